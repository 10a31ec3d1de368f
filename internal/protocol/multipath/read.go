package multipath

import (
	"io"
	"math"
	"net"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
)

// noEnd is receiver.end until the peer has ended its data.
const noEnd = math.MaxInt64

// A receiver is the receiving half of a Conn.
//
// Data that is next to be read is deferred: it stays in its stream until Read takes
// it from there, which saves a copy. It is moved to the buffer only if the reader
// is absent, or if another call waits for the headers that are behind it.
type receiver struct {
	turn progress.Turn // lets one Read run at a time, and holds the read deadline

	read       int64 // all data before this offset has been read
	received   int64 // all data before this offset has arrived
	outOfOrder spans // what has arrived beyond a gap
	highest    int64 // the highest offset that the data of any header reaches
	end        int64 // the offset at which the peer's data ends
	buffer     buffer

	window int64
	limit  int64 // the offset up to which the peer has been allowed to send
	// These are received and read as last sent on a subflow that seemed to work.
	sentReceived, sentRead int64
	// A round is the reading of half a window's worth of bytes. Its duration decides
	// whether the window grows.
	roundOffset int64
	roundStart  time.Time // zero until something has been read

	dst       []byte // what the Read in progress has yet to fill
	placement placement

	shutdown     bool // CloseRead has been called
	readerAbsent bool // data has been deferred for a whole tick, and no Read has begun since
	ackWaiters   int  // the calls that are in awaitAckMayUnlock
}

// hasUpdate reports whether a header would tell the peer of more data received, or
// of more room.
func (in *receiver) hasUpdate() bool { return in.received != in.sentReceived || in.read != in.sentRead }

// markReceived records that the n bytes at offset have arrived.
func (in *receiver) markReceived(offset, n int64) {
	if offset > in.received {
		in.outOfOrder.add(span{offset, offset + n})
		return
	}
	in.received = max(in.received, offset+n)
	for len(in.outOfOrder) > 0 && in.outOfOrder[0].start <= in.received {
		in.received = max(in.received, in.outOfOrder[0].end)
		in.outOfOrder = in.outOfOrder[1:]
	}
}

// copyBuffered fills dst from the buffer, as far as there is data.
func (in *receiver) copyBuffered() {
	for len(in.dst) > 0 && in.read < in.received {
		data := in.buffer.at(in.read)
		n := copy(in.dst, data[:min(int64(len(data)), in.received-in.read)])
		in.markRead(n)
	}
}

// markRead moves past n bytes that have been put in dst.
func (in *receiver) markRead(n int) {
	in.dst = in.dst[n:]
	in.skip(n)
}

// skip moves past n bytes that have arrived.
func (in *receiver) skip(n int) {
	in.read += int64(n)
	in.buffer.drop(in.read, in.read < in.received || len(in.outOfOrder) > 0)
}

// Read is as for net.Conn.
func (c *Conn) Read(b []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closing.closed() {
		return 0, net.ErrClosed
	}
	if len(b) == 0 {
		return 0, nil
	}
	in := &c.in
	if err := in.turn.Enter(&c.changed); err != nil {
		return 0, err
	}
	defer in.turn.Leave(&c.changed)

	in.dst = b
	in.readerAbsent = false
	err := c.fillMayUnlock(len(b))
	n := len(b) - len(in.dst)
	in.dst = nil
	c.updateWindow()
	c.flushMayUnlock()
	return n, err
}

// fillMayUnlock returns once some data has been put in c.in.dst, whose length began
// as size, or with an error.
func (c *Conn) fillMayUnlock(size int) error {
	in := &c.in
	for len(in.dst) == size {
		if err := in.turn.Err(); err != nil {
			return err
		}
		in.copyBuffered()
		progressed := c.receiveDeferred()
		switch {
		case len(in.dst) < size:
			return nil
		case c.endAfter(in.read) != nil:
			return c.endAfter(in.read)
		case progressed:
			c.flushMayUnlock()
		case c.source != nil && !c.stripe:
			c.awaitDataMayUnlock(c.source)
		default:
			c.waitMayUnlock(c.active)
		}
	}
	return nil
}

// endAfter returns the error that Read gives if it has no data at offset, or nil if it waits.
func (c *Conn) endAfter(offset int64) error {
	if offset == c.in.end || (c.err == nil && c.in.shutdown) {
		return io.EOF
	}
	return c.err
}

// CloseRead makes Read return io.EOF where it would wait. The peer is not told.
func (c *Conn) CloseRead() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closing.closed() {
		return net.ErrClosed
	}
	c.in.shutdown = true
	c.wake()
	return nil
}

// updateWindow grows a window that is read quickly, and arranges to tell the peer of
// the room that reading has made: at once for a quarter of the window, and
// otherwise with the next tick.
func (c *Conn) updateWindow() {
	in := &c.in
	if in.roundStart.IsZero() && in.read > 0 {
		in.roundStart = time.Now()
	}
	if in.window < c.maxWindow && in.read-in.roundOffset >= in.window/2 {
		c.endRound()
	}
	if c.active != nil && in.read+in.window-in.limit >= in.window/4 {
		c.active.ackNow()
	} else if in.hasUpdate() {
		c.tickSoon()
	}
}

// endRound grows the window by the rule that a stream follows, so that neither
// this window nor a subflow's holds the other back.
func (c *Conn) endRound() {
	in := &c.in
	now := time.Now()
	took := now.Sub(in.roundStart)
	if took < minGrowPeriod || took < growRoundTrips*c.currentRoundTrip(now) {
		in.window = min(in.window*growthFactor, c.maxWindow)
	}
	in.roundOffset = in.read
	in.roundStart = now
}

// currentRoundTrip is roundTrip with the time that is spent in queues now.
func (c *Conn) currentRoundTrip(now time.Time) time.Duration {
	rtt := c.roundTrip()
	if c.source != nil {
		rtt = max(rtt, c.source.askTransport(now))
	}
	return rtt
}
