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
	Paths     []timelinePath `json:"paths"`
	Intervals []interval     `json:"timeline"`
	kindReport
	failure
}

type timelinePath struct {
	Provider string         `json:"provider"`
	Device   string         `json:"device,omitempty"`
	Local    netip.Addr     `json:"local,omitzero"`
	Remote   netip.AddrPort `json:"remote"`
}

// An interval is one row of the timeline. Time is its end, counted from the start of the test.
type interval struct {
	Time           time.Duration  `json:"time_ns"`
	BytesPerSecond float64        `json:"bytes_per_second"`
	Paths          []pathInterval `json:"paths"`
}

type pathInterval struct {
	State          conn.PathState `json:"state"`
	BytesPerSecond float64        `json:"bytes_per_second"`
	FalseAlarms    int            `json:"false_alarms"`
}

// counters are a connection's byte counts at one time.
type counters struct {
	at    time.Time
	sent  int64
	paths []conn.PathInfo
}

func readCounters(c *conn.Conn) counters {
	info := c.Info()
	r := counters{at: time.Now(), sent: c.Stats().BytesSent, paths: info.Paths}
	if r.paths == nil {
		r.paths = []conn.PathInfo{{Path: info.Path, State: conn.PathActive, BytesSent: r.sent}}
	}
	return r
}

// since returns the interval from before to r. start is when the test began.
func (r counters) since(before counters, start time.Time) interval {
	seconds := r.at.Sub(before.at).Seconds()
	m := interval{Time: r.at.Sub(start), BytesPerSecond: float64(r.sent-before.sent) / seconds}
	for i, p := range r.paths {
		sent := p.BytesSent - before.paths[i].BytesSent
		falseAlarms := p.FalseAlarms - before.paths[i].FalseAlarms
		m.Paths = append(m.Paths, pathInterval{p.State, float64(sent) / seconds, falseAlarms})
	}
	return m
}

// timelineRow lays out one line of the table, whose columns have fixed widths
// because each line is printed at once.
func timelineRow(time, rate string, paths []string) string {
	line := fmt.Sprintf("%9s %8s", time, rate)
	for _, p := range paths {
		line += fmt.Sprintf("   %-17s", p)
	}
	return strings.TrimRight(line, " ")
}

func (m interval) String() string {
	var paths, notes []string
	for i, p := range m.Paths {
		cell := string(p.State)
		if p.BytesPerSecond > 0 {
			cell += fmt.Sprintf(" %.3f", p.BytesPerSecond/1e9)
		}
		paths = append(paths, cell)
		if p.FalseAlarms > 0 {
			notes = append(notes, fmt.Sprintf("false alarms on path %d: %d", i, p.FalseAlarms))
		}
	}
	paths = append(paths, notes...)
	return timelineRow(fmt.Sprintf("%.3f s", m.Time.Seconds()), fmt.Sprintf("%.3f", m.BytesPerSecond/1e9), paths)
}

// showTimeline writes on c as fast as it can, and reports on each interval.
func (b *benchCommand) showTimeline(ctx context.Context, w io.Writer, c *conn.Conn, report *timelineReport) error {
	last := readCounters(c)
	start := last.at
	text := w
	if b.json {
		text = io.Discard
	}
	var titles []string
	for i, p := range last.paths {
		report.Paths = append(report.Paths, timelinePath{
			Provider: verbs.Name(p.Path.Provider),
			Device:   p.Path.Device,
			Local:    p.Path.Local,
			Remote:   p.Path.Remote,
		})
		titles = append(titles, fmt.Sprint("path ", i))
		fmt.Fprintln(text, printable(describePath(i, p)))
	}
	fmt.Fprintf(text, "\n%s\n", timelineRow("time", "GB/s", titles))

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
			last = now
			if b.json {
				report.Intervals = append(report.Intervals, m)
			}
			fmt.Fprintln(text, m)
		case err := <-ended:
			return cmp.Or(ctx.Err(), err)
		}
	}
}
