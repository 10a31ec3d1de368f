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
	// acked counts the times that the transport of a subflow with data in flight was
	// seen to have delivered more. The transports' own counts cannot be added up,
	// because subflows come and go.
	acked uint64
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

// delivery combines what is known by the transports that have data to deliver.
func (cl *closer) delivery() verbs.Delivery {
	c := cl.conn
	all := verbs.Delivery{SinceAck: time.Since(c.out.unprovenSince)}
	for sf := range c.subflows {
		if !sf.hasDataInFlight() && sf != c.active {
			continue
		}
		d := sf.stream.Delivery()
		all.RoundTrip = max(all.RoundTrip, d.RoundTrip, sf.meter.rtt)
		if !sf.hasDataInFlight() {
			continue
		}
		if d.Acked != sf.transport.acked {
			sf.transport.acked = d.Acked
			cl.acked++
		}
		all.SinceAck = min(all.SinceAck, d.SinceAck)
		all.Pending = all.Pending || d.Pending
	}
	all.Acked = cl.acked
	return all
}

// Release implements closing.Conn.
func (cl *closer) Release() { cl.conn.Abort() }
