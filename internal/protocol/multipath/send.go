package multipath

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
)

// A sender is the sending half of a Conn.
type sender struct {
	turn progress.Turn // lets one write run at a time, and holds the write deadline

	acked  int64 // all data before this offset has reached the peer
	sent   int64 // all data before this offset has been given to a subflow
	end    int64 // all data before this offset has been written
	limit  int64 // the offset up to which the peer takes data
	window int64 // the largest window that the peer has announced
	queued spans // data that waits to be sent again, and the joined writes from sent on
	stalls int64 // how many times a write has waited for room

	// joining means that small writes have been queued since the last flush.
	joining bool

	// unprovenSince is when the peer last acknowledged data, or when the oldest
	// unacknowledged data was written if that was later.
	unprovenSince time.Time
	progress      uint64 // counts the acks of data, including data that was a duplicate

	// A run is the data that goes on one subflow before striping turns to another.
	runSubflow *subflow
	runBytes   int64

	state   senderState
	waiters int // the goroutines that are in awaitSenderMayUnlock
	// Only the goroutine that is sending uses these, and it does so without c.mu.
	buffer  buffer // the data from acked to end, for retransmission
	scratch []byte // a header, and the data of a small frame
}

// A senderState says whether a goroutine is sending. Only one does at a time,
// because it releases c.mu while it writes to a stream. Other goroutines leave their
// acks and retransmissions to it, and so never wait for it.
//
//	senderIdle <-> senderBusy <-> senderFlushWanted
type senderState uint8

const (
	senderIdle        senderState = iota
	senderBusy                    // a goroutine is sending
	senderFlushWanted             // as senderBusy, and it must flush before it stops
)

// accept adds n bytes to the data that has been written, and returns their offset.
func (out *sender) accept(n int64, now time.Time) (offset int64) {
	if out.acked == out.end {
		out.unprovenSince = now
	}
	offset = out.end
	out.end += n
	return offset
}

// recordProgress records that the peer has taken in more data.
func (out *sender) recordProgress(now time.Time) {
	out.progress++
	out.unprovenSince = now
}

func (out *sender) startRun(sf *subflow) {
	out.runSubflow = sf
	out.runBytes = 0
}

// awaitSenderMayUnlock waits until the sending goroutine may have finished.
func (c *Conn) awaitSenderMayUnlock() {
	c.out.waiters++
	c.changed.Wait()
	c.out.waiters--
}

// flushMayUnlock sends everything that is due and fits, or leaves that to the
// goroutine that is already sending.
func (c *Conn) flushMayUnlock() {
	idle := c.out.state == senderIdle
	c.out.state = senderFlushWanted
	if idle {
		c.finishSendingMayUnlock()
	}
}

// finishSendingMayUnlock is called by the sending goroutine. It does the flushes that
// are wanted, and then lets another goroutine send.
func (c *Conn) finishSendingMayUnlock() {
	out := &c.out
	for out.state == senderFlushWanted && c.err == nil {
		out.state = senderBusy
		out.joining = false
		out.buffer.drop(out.acked, out.acked < out.end)
		for sf := range c.subflows {
			if len(sf.unsent) > 0 {
				c.sendUnsentMayUnlock(sf)
			}
		}
		c.sendQueuedMayUnlock()
		for sf := range c.subflows {
			if sf.due != dueNothing && len(sf.unsent) == 0 && c.err == nil {
				c.sendFrameMayUnlock(sf, out.end, nil, false, time.Now())
			}
		}
	}
	out.state = senderIdle
	if out.waiters > 0 {
		c.changed.Broadcast()
	}
}

// sendUnsentMayUnlock sends as much as fits of the frame that sf has begun.
func (c *Conn) sendUnsentMayUnlock(sf *subflow) {
	unsent := sf.unsent
	c.mu.Unlock()
	n := sf.stream.TryWrite(unsent, nil)
	c.mu.Lock()
	if n < len(unsent) {
		sf.unsent = unsent[n:]
		return
	}
	sf.unsent = nil
	c.wakeWriter()
}

// wakeWriter wakes a blocked write, once the data that had to go first has gone.
func (c *Conn) wakeWriter() {
	if c.out.turn.Taken() {
		c.wake()
	}
}

// sendQueuedMayUnlock sends as much as fits of the data that waits in the buffer.
func (c *Conn) sendQueuedMayUnlock() {
	out := &c.out
	if len(out.queued) == 0 {
		return
	}
	for c.err == nil {
		out.queued.drop(out.acked)
		if len(out.queued) == 0 {
			c.wakeWriter()
			return
		}
		now := time.Now()
		next := out.queued[0]
		data := out.buffer.at(next.start)
		sf, n := c.schedule(min(int64(len(data)), next.end-next.start), now)
		if sf == nil {
			return
		}
		out.queued.drop(next.start + n)
		sf.slot.BytesResent += min(n, max(out.sent-next.start, 0))
		c.sendFrameMayUnlock(sf, next.start, data[:n], false, now)
	}
}

// queueRetransmit has the next flush send the unacknowledged data of sf again.
func (c *Conn) queueRetransmit(sf *subflow) {
	sf.unacked.drop(c.out.acked)
	for _, s := range sf.unacked {
		c.out.queued.add(s)
	}
	sf.unacked = nil
}

// sendFrameMayUnlock sends a frame on sf, which must have nothing unsent. data may
// be empty. If save is set, data is also copied to the send buffer. The caller is
// the sending goroutine.
func (c *Conn) sendFrameMayUnlock(sf *subflow, offset int64, data []byte, save bool, now time.Time) {
	out := &c.out
	h := c.nextHeader(sf, offset, int64(len(data)), now)
	head := h.append(out.scratch[:0])
	body := data
	if len(data) <= smallFrame {
		head = append(head, data...)
		body = nil
	}
	out.scratch = head

	c.mu.Unlock()
	n := sf.stream.TryWrite(head, body)
	var unsent []byte
	if n < len(head)+len(body) {
		unsent = append(unsent, head[min(n, len(head)):]...)
		unsent = append(unsent, body[max(n-len(head), 0):]...)
	}
	// The copy comes after the write, so that it does not add to the round trip.
	if save {
		out.buffer.write(offset, data)
	}
	c.mu.Lock()
	sf.unsent = unsent
}

// nextHeader returns the header for n bytes at offset, and counts the frame as sent on sf.
func (c *Conn) nextHeader(sf *subflow, offset, n int64, now time.Time) header {
	in, out := &c.in, &c.out
	in.limit = in.read + in.window
	h := header{
		doubts: sf.doubts, length: uint32(n), offset: uint64(offset),
		received: uint64(in.received), window: uint32(in.limit - in.received), seen: uint32(sf.arrived),
	}
	end := sf.written + headerLen + n
	// An update asks for an ack too, because nothing else would show that it was lost.
	if n > 0 || (in.hasUpdate() && !sf.suspect()) {
		h.flags |= flagAnswer
		in.sentReceived = in.received
		in.sentRead = in.read
		sf.neededEnd = end
	}
	probing := sf.due == dueProbe
	if probing || (n > 0 && end-max(sf.lastUrgent, sf.acked) >= c.urgentAckInterval(sf)) {
		h.flags |= flagAnswer | flagUrgent
		sf.lastUrgent = end
	}
	if n == 0 {
		h.flags |= c.closing.flags()
	} else {
		sf.unacked.drop(out.acked)
		sf.unacked.add(span{offset, offset + n})
		out.sent = max(out.sent, offset+n)
		sf.dataEnd = end
		sf.slot.BytesSent += n
		if out.runSubflow != sf {
			out.startRun(sf)
		}
		out.runBytes += n
	}
	if h.flags&flagAnswer != 0 {
		sf.meter.recordSend(sf.inFlight(), end, n, probing && sf.inFlight() <= headerLen, now)
		c.expectAck(sf, end, now)
	}
	sf.written = end
	sf.ackDelayed = false
	sf.doubts = 0
	sf.due = dueNothing
	// Only a frame without data can carry the flags for closing, so a probe that was
	// to carry them is still due.
	if n > 0 && probing && c.closing.flags() != 0 {
		sf.due = dueProbe
	}
	return h
}
