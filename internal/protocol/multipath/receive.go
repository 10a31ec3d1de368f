package multipath

import (
	"errors"
	"io"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
)

// This file parses the frames that have arrived. Nothing in it releases c.mu or
// waits for the network.

var (
	errTooManyGaps  = protocolError("left too many gaps in the stream")
	errSubflowEnded = protocolError("ended one path's stream")
)

// receiveDeferred returns to the data that was left in streams, and reports whether
// that changed anything.
func (c *Conn) receiveDeferred() (progressed bool) {
	for sf := range c.subflows {
		if !sf.deferred {
			continue
		}
		before := sf.consumed
		c.receive(sf)
		if sf.consumed != before || sf.lost() {
			progressed = true
		}
	}
	if progressed {
		c.wake()
	}
	return progressed
}

// receive handles the frames that have arrived on sf, and the end of its stream.
func (c *Conn) receive(sf *subflow) {
	if sf.lost() || c.err != nil || sf == c.in.placement.subflow {
		return
	}
	arrived, streamErr := sf.stream.Received()
	var now time.Time
	if arrived > sf.arrived {
		now = time.Now()
		sf.recordArrival(now)
		// A lone header behind deferred data may be a probe, which cannot be parsed yet.
		if sf.deferred && sf.ackDelayed && arrived-sf.arrived == headerLen {
			sf.ackNow()
		}
		sf.arrived = arrived
		if sf.frameLeft > 0 {
			sf.ackDelayed = true // a long frame is acknowledged piece by piece
			c.lastWorked = now
			sf.slot.path.hear(now)
		}
	}
	err := c.parseFrames(sf, streamErr != nil, now)
	switch {
	case errors.Is(err, errTooManyGaps):
		c.dropSubflow(sf, err)
	case err != nil:
		// The rest cannot be trusted, so fail must not parse it.
		sf.arrived = sf.consumed
		c.in.placement.gotData = 0
		c.fail(err)
	case streamErr == io.EOF:
		c.dropSubflow(sf, errSubflowEnded)
	case streamErr != nil:
		c.dropSubflow(sf, streamErr)
	case sf.ackDelayed || sf.deferred:
		c.tickSoon()
	}
	c.ackPeerCloseIfReady()
}

// parseFrames consumes the bytes that have arrived on sf. Unless drain is set, it
// may stop at data that it defers. now is the time, or zero if the caller has not
// read the clock.
func (c *Conn) parseFrames(sf *subflow, drain bool, now time.Time) error {
	sf.deferred = false
	for sf.consumed < sf.arrived {
		switch {
		case sf.frameLeft > 0:
			err := c.consumeData(sf, drain)
			if err != nil || sf.deferred {
				return err
			}
		case sf.arrived-sf.consumed < headerLen:
			return nil
		default:
			if now.IsZero() {
				now = time.Now()
			}
			if p := &c.in.placement; p.gotHeader {
				p.gotHeader = false
				sf.consumed += headerLen
			} else if err := sf.readFull(sf.headerBuf[:]); err != nil {
				return err
			}
			if err := c.handleHeader(sf, parseHeader(&sf.headerBuf), now); err != nil {
				return err
			}
		}
		if sf.frameFlags&flagAnswer != 0 {
			sf.ackDelayed = true
		}
		if sf.frameFlags&flagUrgent != 0 && sf.frameLeft == 0 {
			sf.ackNow()
		}
	}
	return nil
}

// readFull fills b from the stream. That many bytes must have arrived.
func (sf *subflow) readFull(b []byte) error {
	n, err := io.ReadFull(sf.stream, b)
	sf.consumed += int64(n)
	return err
}

// consumeData consumes some of the current frame's data, or sets sf.deferred.
func (c *Conn) consumeData(sf *subflow, drain bool) (err error) {
	in := &c.in
	placed := in.placement.gotData
	if placed == 0 {
		in.copyBuffered()
	}
	offset := sf.frameOffset
	n := min(sf.frameLeft, sf.arrived-sf.consumed)
	switch {
	case placed > 0: // the data is already in the Read's buffer
		n = placed
		in.placement.gotData = 0
		sf.consumed += n
		if !c.closing.closed() {
			in.markReceived(offset, n)
			in.markRead(int(n))
			in.copyBuffered()
		}
	case c.closing.closed() || offset < in.received: // it is unwanted, or a duplicate
		if !c.closing.closed() {
			n = min(n, in.received-offset)
		}
		n = min(n, pageSize)
		discard := bufpool.Get(pageSize)
		err = sf.readFull(discard.Bytes[:n])
		discard.Release()
	case offset == in.read && len(in.dst) > 0: // a Read is waiting for it
		n = min(n, int64(len(in.dst)))
		err = sf.readFull(in.dst[:n])
		if err == nil {
			in.markReceived(offset, n)
			in.markRead(int(n))
			in.copyBuffered()
		}
	case offset == in.received && !drain && c.mayDefer():
		sf.deferred = true
		return nil
	case offset > in.received && int64(len(in.outOfOrder)) > in.window/smallFrame:
		return errTooManyGaps
	default: // it goes to the buffer
		room := in.buffer.at(offset)
		n = min(n, int64(len(room)))
		err = sf.readFull(room[:n])
		if err == nil {
			in.markReceived(offset, n)
			in.copyBuffered()
		}
	}
	sf.frameOffset += n
	sf.frameLeft -= n
	sf.slot.BytesReceived += n
	return err
}

// mayDefer reports whether data can be left in its stream for Read. It cannot if
// the peer's Close waits for its ack, or if a call waits for the headers behind it
// and no Read is in progress.
func (c *Conn) mayDefer() bool {
	in := &c.in
	return !in.readerAbsent && !c.closing.peerClosed() && (in.ackWaiters == 0 || in.turn.Taken())
}

// checkHeader returns an error if no correct peer could have sent h on sf.
func (c *Conn) checkHeader(sf *subflow, h *header) error {
	in := &c.in
	limit := uint64(min(in.limit, in.end))
	switch {
	case h.offset > limit || uint64(h.length) > limit-h.offset:
		return protocolError("sent %d bytes at offset %d, past the limit of %d", h.length, h.offset, limit)
	case h.received > uint64(c.out.sent):
		return protocolError("acknowledged %d bytes of %d", h.received, c.out.sent)
	case h.newlySeen(sf.acked) > sf.inFlight():
		return protocolError("acknowledged more than was sent on a path")
	case h.flags&flagEnd == 0 && h.flags&flagClosed != 0:
		return protocolError("closed without ending its stream")
	case h.flags&flagEnd != 0 && (h.length != 0 || !in.canEndAt(int64(h.offset))):
		return protocolError("ended its stream at offset %d, which contradicts what it sent", h.offset)
	}
	return nil
}

// canEndAt reports whether an end at offset agrees with the peer's earlier headers.
func (in *receiver) canEndAt(offset int64) bool {
	return offset >= in.highest && (in.end == noEnd || offset == in.end)
}

// handleHeader acts on a header that came on sf. An error ends the connection.
func (c *Conn) handleHeader(sf *subflow, h header, now time.Time) error {
	if err := c.checkHeader(sf, &h); err != nil {
		return err
	}
	if !c.started {
		c.start()
	}
	sf.frameOffset = int64(h.offset)
	sf.frameLeft = int64(h.length)
	sf.frameFlags = h.flags
	if n := h.newlySeen(sf.acked); n > 0 {
		if sf.meter.rtt == 0 {
			sf.meter.networkRTT = sf.stream.Delivery().MinRoundTrip
		}
		c.handleAck(sf, n, now)
		c.recordAnswer(sf, now)
	}
	if h.length > 0 {
		c.in.highest = max(c.in.highest, sf.frameOffset+sf.frameLeft)
		c.lastWorked = now
		sf.slot.path.hear(now)
		if !sf.suspect() {
			c.source = sf
		}
	}
	// Headers on different subflows can overtake each other, so these only rise.
	out := &c.out
	if int64(h.received) > out.acked {
		out.acked = int64(h.received)
		out.recordProgress(now)
	}
	out.limit = max(out.limit, int64(h.received)+int64(h.window))
	out.window = max(out.window, min(int64(h.window), c.maxWindow))

	if h.flags&flagEnd != 0 {
		c.in.end = int64(h.offset)
	}
	c.closing.handleFlags(h.flags)
	if h.flags&flagReset != 0 {
		return errReset
	}
	if h.doubts != 0 {
		for other := range c.subflows {
			if other != sf && h.doubts&(1<<other.slot.index) != 0 {
				c.markSuspect(other, errPeerDoubts)
			}
		}
	}
	return nil
}
