package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/netip"
	"strings"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/command/bench"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// maxTimeline is within the time that a bench server allows one test.
const maxTimeline = 9 * time.Minute

// A timelineReport is the JSON of bench --timeline.
type timelineReport struct {
	// Paths are as they were at the start.
	Paths   []timelinePath `json:"paths"`
	Moments []moment       `json:"timeline"`
	failure
}

type timelinePath struct {
	Provider string         `json:"provider"`
	Device   string         `json:"device,omitempty"`
	Local    netip.Addr     `json:"local,omitzero"`
	Remote   netip.AddrPort `json:"remote"`
}

// A moment is the end of one interval.
type moment struct {
	Time           time.Duration `json:"time_ns"`
	BytesPerSecond float64       `json:"bytes_per_second"`
	Paths          []pathMoment  `json:"paths"`
}

type pathMoment struct {
	State          conn.PathState `json:"state"`
	BytesPerSecond float64        `json:"bytes_per_second"`
}

// describePath says in a line what a connection's ith path is, and how it is.
func describePath(i int, p conn.PathInfo) string {
	line := fmt.Sprintf("path %d is %s", i, p.State)
	if p.Path.Provider != nil {
		line += ": " + p.Path.String()
	}
	if p.Err != nil {
		line += fmt.Sprintf(" (%v)", p.Err)
	}
	return line
}

// A reading is a connection's counters at one time.
type reading struct {
	at    time.Time
	sent  int64
	paths []conn.PathInfo
}

func readCounters(c *conn.Conn) reading {
	info := c.Info()
	r := reading{at: time.Now(), sent: c.Stats().BytesSent, paths: info.Paths}
	if r.paths == nil {
		r.paths = []conn.PathInfo{{Path: info.Path, State: conn.PathActive, BytesSent: r.sent}}
	}
	return r
}

// since returns the interval that began with before.
func (r reading) since(before reading, start time.Time) moment {
	seconds := r.at.Sub(before.at).Seconds()
	m := moment{Time: r.at.Sub(start), BytesPerSecond: float64(r.sent-before.sent) / seconds}
	for i, p := range r.paths {
		m.Paths = append(m.Paths, pathMoment{p.State, float64(p.BytesSent-before.paths[i].BytesSent) / seconds})
	}
	return m
}

// row lays out one line of the table, which is printed as it grows.
func row(time, rate string, paths []string) string {
	line := fmt.Sprintf("%9s %8s", time, rate)
	for _, p := range paths {
		line += fmt.Sprintf("   %-17s", p)
	}
	return strings.TrimRight(line, " ")
}

func (m moment) String() string {
	var paths []string
	for _, p := range m.Paths {
		cell := string(p.State)
		if p.BytesPerSecond > 0 {
			cell += fmt.Sprintf(" %.3f", p.BytesPerSecond/1e9)
		}
		paths = append(paths, cell)
	}
	return row(fmt.Sprintf("%.3f s", m.Time.Seconds()), fmt.Sprintf("%.3f", m.BytesPerSecond/1e9), paths)
}

// showTimeline writes on c as fast as it can, and reports on each interval.
func (b *benchCommand) showTimeline(ctx context.Context, w io.Writer, c *conn.Conn, report *timelineReport) error {
	last := readCounters(c)
	start, text := last.at, w
	if b.json {
		text = io.Discard
	}
	var titles []string
	for i, p := range last.paths {
		report.Paths = append(report.Paths, timelinePath{verbs.Name(p.Path.Provider), p.Path.Device, p.Path.Local, p.Path.Remote})
		titles = append(titles, fmt.Sprint("path ", i))
		fmt.Fprintln(text, printable(describePath(i, p)))
	}
	fmt.Fprintf(text, "\n%s\n", row("time", "GB/s", titles))

	ended := make(chan error, 1)
	go func() {
		_, err := bench.Bulk(c, cmp.Or(b.size, 64<<10))(b.timeline)
		ended <- err
	}()
	ticker := time.NewTicker(b.schedule.Each)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			now := readCounters(c)
			m := now.since(last, start)
			if last = now; b.json {
				report.Moments = append(report.Moments, m)
			}
			fmt.Fprintln(text, m)
		case err := <-ended:
			return cmp.Or(ctx.Err(), err)
		}
	}
}
