package stream

import (
	"errors"
	"io"
)

// This file is the stream's second API. It is for package multipath, which serves
// several streams at once and so must never block in one of them. It is used as a
// non-blocking socket is used with epoll:
//
//   - To read, ask Received how much has arrived, and Read no more than that.
//   - To write, call TryWrite and never Write. WriteSpace says what would fit.
//   - To learn of events, register a callback with SetObserver. An event is a
//     message that has arrived, room to write that has come free, or a failure.
//   - To learn of them sooner, poll one stream in WaitEvent, which InterruptWait
//     ends. With a DirectRead, WaitEvent can also save the copy from the window.

// eventState is the part of a Conn that reports events.
type eventState struct {
	observer    func()
	waiting     bool // a WaitEvent is in progress
	interrupted bool // InterruptWait has ended that WaitEvent, or will end the next
}

var errNoRoom = errors.New("no room")

// SetObserver has f called after each event, unless a WaitEvent is in progress
// and reports the event by returning. f is called without the lock. The stream is
// not polled until f returns. It also stops asking for proofs of delivery by itself,
// because its owner has its own acknowledgements.
func (c *Conn) SetObserver(f func()) {
	c.driver.Lock()
	defer c.driver.Unlock()
	c.events.observer = f
	c.out.proofs.automatic = false
	c.driver.SetLazyPolling(false)
}

func (c *Conn) notifyObserverMayUnlock() {
	if f := c.events.observer; f != nil && !c.events.waiting {
		c.driver.Unlock()
		f()
		c.driver.Lock()
	}
}

// A DirectRead asks WaitEvent to read the next bytes by direct placement: first
// into Head, which may be empty, and then into Body.
type DirectRead struct {
	Head, Body []byte
	// BodyLen returns how many of the bytes that follow head belong in Body. It is
	// called with the stream locked.
	BodyLen func(head []byte) int
}

// PlacesDirectly reports whether WaitEvent has any use for a DirectRead.
func (c *Conn) PlacesDirectly() bool { return c.in.placer != nil }

// WaitEvent polls until there may have been an event, or until InterruptWait. Its
// calls must not overlap.
//
// If r is not nil, WaitEvent may overwrite any of r.Body, and nothing else may read
// the stream meanwhile. A result above zero means that it has read all of r.Head
// and that many bytes of r.Body, which did not have to pass through the window.
func (c *Conn) WaitEvent(r *DirectRead) (n int) {
	c.driver.Lock()
	defer c.driver.Unlock()
	if !c.events.interrupted && c.err == nil {
		c.events.waiting = true
		if r == nil || c.in.window.unread > 0 {
			c.driver.Wait()
		} else if err := c.driver.Enter(&c.in.turn); err == nil {
			n = c.waitDirectRead(r)
			c.finishReading()
		}
	}
	c.events.waiting = false
	c.events.interrupted = false
	return n
}

// waitDirectRead is like waitInto, for a DirectRead. It drops the lock.
func (c *Conn) waitDirectRead(r *DirectRead) int {
	headLen := len(r.Head)
	unfilled := c.waitWithPlacement(headLen, r.Body)
	if unfilled == nil {
		return 0
	}
	n := max(min(c.in.window.unread-headLen, c.in.placement.End), 0)
	if n > 0 {
		n = min(n, r.BodyLen(unfilled[:headLen]))
	}
	c.finishPlacement(unfilled[headLen:], r.Body, n)
	if n > 0 {
		copy(r.Head, unfilled)
		c.in.window.consume(headLen + n)
	}
	return n
}

// InterruptWait ends the WaitEvent in progress, or the next one if there is none.
func (c *Conn) InterruptWait() {
	c.driver.Lock()
	defer c.driver.Unlock()
	if c.events.waiting && !c.events.interrupted {
		c.driver.Wake()
	}
	c.events.interrupted = true
}

// Received returns how many bytes have arrived since the stream began. Read gives
// those without waiting. If no more will arrive, the error says why.
func (c *Conn) Received() (int64, error) {
	c.driver.Lock()
	defer c.driver.Unlock()
	if c.closing.peerDoneWriting() {
		return c.stats.BytesReceived, io.EOF
	}
	return c.stats.BytesReceived, c.err
}

// WriteSpace estimates how many bytes TryWrite would take. It is zero only if
// nothing can be written before the next event.
func (c *Conn) WriteSpace() (n int) {
	c.driver.Lock()
	defer c.driver.Unlock()
	out := &c.out
	if out.credits() == 0 || out.queue.freeSlots() <= maxParts+controlSlots {
		return out.held.space()
	}
	for _, target := range out.targets {
		n += int(min(target.len, MaxWindow/2))
	}
	held := out.held.len()
	// A full bounce buffer counts as one byte, because it grows only when a write
	// finds it full.
	return min(n-held, max(out.queue.freeBytes()-held, 1))
}

// Joining reports whether a small write would now be held, to be joined with later
// ones. Only an event ends that.
func (c *Conn) Joining() bool {
	c.driver.Lock()
	defer c.driver.Unlock()
	return c.out.messagesScarce()
}

// TryWrite writes as much of head and then body as there is room for now, and
// returns the number of bytes. It leaves a failure for Received to report.
func (c *Conn) TryWrite(head, body []byte) int {
	c.driver.Lock()
	defer c.driver.Unlock()
	if err := c.driver.Enter(&c.out.turn); err != nil {
		return 0
	}
	defer c.leaveTurn(&c.out.turn)
	parts := append(c.out.roomForParts(2), head)
	if len(body) > 0 {
		parts = append(parts, body)
	}
	c.out.nonblocking = true
	n, _ := c.sendMayUnlock(parts, len(head)+len(body), nil)
	c.out.nonblocking = false
	clear(parts)
	return n
}
