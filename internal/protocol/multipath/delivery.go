package multipath

import (
	"context"
	"net"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
)

// This file says how much of the written data has reached the peer. Nothing has to
// ask for that proof, because every frame with data asks for an ack.

// unproven returns how many written bytes the peer has not acknowledged, and still wants.
func (c *Conn) unproven() int64 {
	if c.closing.peerClosed() || c.closing.local == localCloseAcked {
		return 0
	}
	return c.out.end - c.out.acked
}

// Flush returns nil once all that was written before the call has reached the peer,
// or the peer has closed. It ignores deadlines.
func (c *Conn) Flush(ctx context.Context) error {
	stop := c.wakeWhenDone(ctx)
	defer stop()
	c.mu.Lock()
	defer c.mu.Unlock()
	target := c.out.end
	for probed := false; ; probed = true {
		switch {
		case c.out.acked >= target || c.unproven() == 0:
			return nil
		case c.closing.closed():
			return net.ErrClosed
		case c.err != nil:
			return c.err
		case ctx.Err() != nil:
			return ctx.Err()
		case probed:
			c.awaitAckMayUnlock(c.active)
		default:
			c.probeDataCarriers()
			c.flushMayUnlock()
		}
	}
}

// probeDataCarriers asks the peer not to delay its ack of the data in flight.
func (c *Conn) probeDataCarriers() {
	for sf := range c.subflows {
		if c.carriesData(sf) {
			c.probe(sf)
		}
	}
}

// A closer implements closing.Conn. Its methods take Conn.mu.
type closer struct {
	conn     *Conn
	deadline progress.Deadline
	// firstAcked has each transport's count of acks when the close first looked at it.
	firstAcked map[*subflow]uint64
}

// Wait implements closing.Conn.
func (cl *closer) Wait(limit time.Duration) closing.Status {
	c := cl.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	cl.deadline.Set((*waker)(c), time.Now().Add(limit))
	for c.closing.local != localCloseAcked && c.err == nil && !cl.deadline.Expired() {
		c.awaitAckMayUnlock(c.active)
	}
	cl.deadline.Set((*waker)(c), time.Time{})
	return closing.Status{
		Unproven: c.unproven(),
		Done:     c.closing.local == localCloseAcked,
		Err:      c.err,
		Since:    c.out.unprovenSince,
		Progress: c.out.progress,
		Delivery: cl.delivery(),
	}
}

// delivery combines what is known by the transports that have data to deliver. One that
// has delivered it all shows nothing, since a stopped peer's kernel acknowledges TCP too.
func (cl *closer) delivery() verbs.Delivery {
	c := cl.conn
	all := verbs.Delivery{SinceAck: time.Since(c.out.unprovenSince)}
	sinceAnyAck := all.SinceAck
	for sf := range c.subflows {
		if !sf.hasDataInFlight() && sf != c.active {
			continue
		}
		d := sf.stream.Delivery()
		all.RoundTrip = max(all.RoundTrip, d.RoundTrip, sf.meter.rtt)
		if !sf.hasDataInFlight() {
			continue
		}
		acked := cl.ackedSinceClose(sf, d)
		if acked == 0 && !closing.KnowsAckTime(d) {
			d.SinceAck = time.Since(c.out.unprovenSince)
		}
		sinceAnyAck = min(sinceAnyAck, d.SinceAck)
		if d.Pending {
			all.Pending = true
			all.Starved = all.Starved || d.Starved
			all.Acked += acked
			all.SinceAck = min(all.SinceAck, d.SinceAck)
		}
	}
	if !all.Pending {
		all.SinceAck = sinceAnyAck
	}
	return all
}

// ackedSinceClose returns how much more the transport of sf has delivered, given its state d.
func (cl *closer) ackedSinceClose(sf *subflow, d verbs.Delivery) uint64 {
	if cl.firstAcked == nil {
		cl.firstAcked = make(map[*subflow]uint64)
	}
	if _, seen := cl.firstAcked[sf]; !seen {
		cl.firstAcked[sf] = d.Acked
	}
	return d.Acked - cl.firstAcked[sf]
}

// Release implements closing.Conn.
func (cl *closer) Release() { cl.conn.Abort() }
