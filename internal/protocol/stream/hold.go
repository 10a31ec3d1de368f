package stream

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
)

// This file joins small writes.
//
// The peer allows a fixed number of messages in each round trip, so short messages
// cannot fill a long link. While messages are plentiful, each write is sent at
// once. Once they are scarce, short writes are copied into one buffer, and sent as
// one message when that is full. The last third of the credits is enough to fill
// the largest window in that way.
//
// Bytes are held only if the credit and the peer's buffer for them are there
// already. Sending them therefore never waits for the peer's application, and a
// write to a peer that does not read blocks just when it otherwise would.

// heldData is data that writes have accepted, and that has not been posted.
type heldData struct {
	buf   *bufpool.Buffer // nil if nothing is held
	limit int             // how many bytes fit in the message
	// overdue means that the data has waited long enough for more to join it.
	overdue bool
	timer   checkTimer
	// scarceAt is when a write last found messages scarce.
	scarceAt time.Time

	// poll is Conn.pollWhileHolding, bound once so that starting it allocates nothing.
	poll    func()
	polling bool
	parts   [1][]byte // here to save an allocation
}

func (h *heldData) len() int {
	if h.buf == nil {
		return 0
	}
	return len(h.buf.Bytes)
}

// space returns how many more bytes can join the ones that are held.
func (h *heldData) space() int { return h.limit - h.len() }

// take returns the buffer, which may be nil, and leaves nothing held.
func (h *heldData) take() *bufpool.Buffer {
	buf := h.buf
	h.buf = nil
	h.limit = 0
	h.overdue = false
	return buf
}

// creditsScarce reports whether two thirds of the credits are in use. A peer returns
// credits once half are, so that never holds of a stream that has been quiet.
func (s *sender) creditsScarce() bool { return s.credits() <= s.scarceCredits }

// messagesScarce reports whether credits or places in the send queue are running out.
func (s *sender) messagesScarce() bool {
	return s.creditsScarce() || s.queue.slotsScarce()
}

// worthJoining reports whether a write of size bytes is short enough to be joined.
func (c *Conn) worthJoining(size int) bool {
	return size <= maxNearJoin || (size < c.out.pieceLen && c.roundTrip.distant())
}

// pollBeforeHolding polls before a write of size bytes is held, because messages may
// seem scarce only because nobody has looked for credits. In software it does not
// if they ran short just now too: such writes come so fast that joining them saves
// many system calls. It may drop the lock.
func (c *Conn) pollBeforeHolding(size int) {
	out := &c.out
	if out.held.buf != nil || out.nonblocking || !c.worthJoining(size) {
		return
	}
	if out.direct {
		previous := out.held.scarceAt
		out.held.scarceAt = time.Now()
		if out.held.scarceAt.Sub(previous) < rapidWrites {
			return
		}
	} else {
		c.driver.StopBackgroundPolling() // a busy writer polls for less than waking that costs
	}
	c.driver.Poll()
	if out.messagesScarce() {
		c.driver.Poll() // the first may have found only this end's completions
	}
}

// shouldHold reports whether a write with size bytes left should be held, as far as
// it fits. There must be room for a message.
func (c *Conn) shouldHold(size int) bool {
	out := &c.out
	if out.held.buf != nil {
		return true
	}
	return out.messagesScarce() && size < out.messageRoom() && c.worthJoining(size)
}

// hold copies as much of parts as fits to the held data, and returns how much that was.
func (c *Conn) hold(parts [][]byte) int {
	held := &c.out.held
	if held.buf == nil {
		c.startHolding()
	}
	before := held.len()
	for _, part := range parts {
		held.buf.Bytes = append(held.buf.Bytes, part[:min(len(part), held.space())]...)
	}
	return held.len() - before
}

// startHolding begins a message, and makes sure that it is sent even if no more
// writes come.
func (c *Conn) startHolding() {
	out := &c.out
	held := &out.held
	held.limit = min(out.joinedLen, out.messageRoom())
	held.buf = bufpool.Get(held.limit)
	held.buf.Bytes = held.buf.Bytes[:0]

	// Near the peer, the data goes when credits return. That is sooner than any timer
	// would fire, provided that somebody polls.
	if !held.polling && c.driver.CanPoll() {
		if held.poll == nil {
			held.poll = c.pollWhileHolding
		}
		held.polling = true
		go held.poll()
	}
	// Far from it, the timer spreads the remaining credits over the round trip.
	if !held.timer.pending {
		delay := c.roundTrip.current() / time.Duration(2*int(out.credits()))
		held.timer.start(max(delay, minHoldTime), c, (*Conn).markHeldOverdue)
	}
}

func (c *Conn) markHeldOverdue() { c.out.held.overdue = c.out.held.buf != nil }

// pollWhileHolding polls until the held data has gone, or another goroutine polls.
// It takes the lock.
func (c *Conn) pollWhileHolding() {
	c.driver.Lock()
	defer c.driver.Unlock()
	for c.out.held.buf != nil && c.driver.CanPoll() {
		c.driver.Wait()
	}
	c.out.held.polling = false
}

// heldDue reports whether there is held data that should be sent now. Control
// messages and proofs must not overtake it.
func (s *sender) heldDue() bool {
	if s.held.buf == nil {
		return false
	}
	return s.held.overdue || s.held.space() == 0 || !s.messagesScarce() || s.owesOrdered()
}

// sendHeldMayUnlock posts the held data as one message. The send queue must have
// room for it.
func (c *Conn) sendHeldMayUnlock() {
	held := &c.out.held
	buf := held.take()
	held.parts[0] = buf.Bytes
	toCopy := c.addMessage(held.parts[:], len(buf.Bytes), nil)
	c.piggybackControl()
	c.postMayUnlock(toCopy)
	held.parts[0] = nil
	buf.Release()
}
