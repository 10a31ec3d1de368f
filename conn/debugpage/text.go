package debugpage

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
)

const heading = "ID\tKIND\tSTATE\tPROVIDER\tDEVICE\tLOCAL\tREMOTE\tAGE\tUNREAD\tUNACKED\tSENT\tRECEIVED\tLATENCY\tNOTES"

// writeText writes a table with one line for each socket, so that grep and awk work on it.
// No cell is empty, and only the last has spaces.
func (p *page) writeText(w io.Writer) error {
	// The buffer keeps the first error, and Flush returns it.
	out := bufio.NewWriter(w)
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, heading)
	for _, r := range p.Sockets {
		cells := r.cells()
		for i, cell := range cells {
			cells[i] = cmp.Or(strings.ReplaceAll(cell, " ", `\x20`), "-")
		}
		fmt.Fprintf(table, "%s\t%s\n", strings.Join(cells, "\t"), cmp.Or(strings.Join(r.notes(), "; "), "-"))
	}
	_ = table.Flush()
	fmt.Fprintf(out, "# %d shown, %d matching, %d in all", len(p.Sockets), p.Matching, p.Total)
	if shown := len(p.Sockets); shown > 0 && shown < p.Matching {
		fmt.Fprintf(out, "; for the next, set after=%d", p.Sockets[shown-1].ID)
	}
	fmt.Fprintln(out)
	return out.Flush()
}

// cells returns the columns before the notes.
func (r *row) cells() []string {
	var device, unread, unacked, sent, received, latency string
	if c := r.Connection; c != nil {
		device = c.Device
		unread, unacked = number(c.Unread), number(c.Unacked)
		sent, received = number(c.BytesSent), number(c.BytesReceived)
		if c.Latency > 0 {
			latency = c.Latency.Round(time.Microsecond).String()
		}
	}
	return []string{
		strconv.FormatUint(r.ID, 10), string(r.Kind), string(r.State), strings.Join(r.Providers, ","), device,
		r.Local, r.Remote, r.Age.Round(time.Second).String(), unread, unacked, sent, received, latency,
	}
}

func number(n int64) string { return strconv.FormatInt(n, 10) }

// notes returns what has no column.
func (r *row) notes() (notes []string) {
	if r.Error != "" {
		notes = append(notes, r.Error)
	}
	if q := r.Queue; q != nil {
		notes = append(notes, fmt.Sprintf("%d of %d waiting", q.Waiting, q.Backlog))
	}
	if p := r.Packets; p != nil {
		notes = append(notes, fmt.Sprintf("messages sent %d, received %d, peers %d", p.Sent, p.Received, p.Peers))
	}
	c := r.Connection
	if c == nil {
		return notes
	}
	if c.Upgraded {
		notes = append(notes, "upgraded to "+c.Path)
	}
	for _, why := range c.Fallback {
		notes = append(notes, "not "+why)
	}
	for _, p := range c.Paths {
		note := fmt.Sprintf("%s path %s", p.State, p.Path)
		if p.Error != "" {
			note += ": " + p.Error
		}
		notes = append(notes, note)
	}
	return append(notes, c.Unapplied...)
}
