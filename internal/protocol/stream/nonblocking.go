package stream

import (
	"errors"
	"io"
)

// The methods in this file are for an owner that serves several streams at once,
// and so must never be stuck in one. It uses no other way to read or write.

// An owner is the state behind Observe, Await and Nudge.
type owner struct {
	observer func()
	awaiting bool
	nudged   bool
	hasty    bool // a write is to return rather than wait for room
}

var errNoRoom = errors.New("no room")

// Observe has f called after anything has arrived, room has come free or the
// stream has failed, except while a call of Await is there to be told. The stream
// is not polled until f returns.
func (c *Conn) Observe(f func()) {
	c.driver.Lock()
	defer c.driver.Unlock()
	c.owner.observer = f
	c.driver.SetLazyPolling(false)
}

func (c *Conn) tellOwner() {
	if f := c.owner.observer; f != nil && !c.owner.awaiting {
		c.driver.Unlock()
		f()
		c.driver.Lock()
	}
}

// A Landing is where an owner would like the next bytes: first Head, which may
// be empty, and then Body.
type Landing struct {
	Head, Body []byte
	// Fits says how many of the bytes that follow head belong in Body. It is called
	// with the stream locked.
	Fits func(head []byte) int
}

// Diverts reports whether Await has any use for a Landing.
func (c *Conn) Diverts() bool { return c.diverter != nil }

// Await polls until there may be something to observe, or until Nudge. Its calls
// must not overlap.
//
// If l is not nil, Await may scribble on l.Body, and nothing else may read the
// stream meanwhile. A result above zero means that it has read all of l.Head and
// that much of l.Body, which spares those bytes the way through the window.
func (c *Conn) Await(l *Landing) (n int) {
	c.driver.Lock()
	defer c.driver.Unlock()
	if !c.owner.nudged && c.err == nil {
		if c.owner.awaiting = true; l == nil || c.window.unread > 0 {
			c.driver.Wait()
		} else if c.driver.Enter(&c.reader) == nil {
			n = c.land(l)
			c.leaveReader()
		}
	}
	c.owner.awaiting, c.owner.nudged = false, false
	return n
}

func (c *Conn) land(l *Landing) int {
	skip := len(l.Head)
	vacant := c.divert(skip, l.Body)
	if vacant == nil {
		return 0
	}
	n := max(min(c.window.unread-skip, c.diversion.End), 0)
	if n > 0 {
		n = min(n, l.Fits(vacant[:skip]))
	}
	if c.mend(vacant[skip:], l.Body, n); n > 0 {
		copy(l.Head, vacant)
		c.window.consume(skip + n)
	}
	return n
}

// Nudge ends the Await in progress, or else the next.
func (c *Conn) Nudge() {
	c.driver.Lock()
	defer c.driver.Unlock()
	if c.owner.awaiting && !c.owner.nudged {
		c.driver.Wake()
	}
	c.owner.nudged = true
}

// Arrived returns how many bytes have arrived in all, which Read gives without
// waiting, and why no more will, if that is so.
func (c *Conn) Arrived() (int64, error) {
	c.driver.Lock()
	defer c.driver.Unlock()
	if c.peerDone {
		return c.stats.BytesReceived, io.EOF
	}
	return c.stats.BytesReceived, c.err
}

// Room estimates how many bytes Offer would take. It is zero only if something
// has to be observed first.
func (c *Conn) Room() (n int) {
	c.driver.Lock()
	defer c.driver.Unlock()
	if c.sent == c.limit || c.sends.freeSlots() <= maxParts+controlSlots {
		return 0
	}
	for _, t := range c.targets {
		n += int(min(t.len, MaxWindow/2))
	}
	// A full stage grows only when a write finds it so.
	return min(n, max(c.sends.freeBytes(), 1))
}

// Offer writes as much of head and body as there is room for now. A failure is
// left for Arrived to report.
func (c *Conn) Offer(head, body []byte) int {
	c.driver.Lock()
	defer c.driver.Unlock()
	if c.driver.Enter(&c.writer) != nil {
		return 0
	}
	defer c.leave(&c.writer)
	parts := append(c.parts[:0], head)
	if len(body) > 0 {
		parts = append(parts, body)
	}
	c.owner.hasty = true
	n, _ := c.send(parts, len(head)+len(body), nil)
	c.owner.hasty = false
	clear(parts)
	return n
}
