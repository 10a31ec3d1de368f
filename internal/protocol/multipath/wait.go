package multipath

import (
	"context"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
)

// waitMayUnlock waits until something may have changed. It polls sf meanwhile,
// unless sf is nil or another call is polling.
func (c *Conn) waitMayUnlock(sf *subflow) {
	if sf == nil || c.polled != nil {
		c.changed.Wait()
		return
	}
	c.pollMayUnlock(sf, nil)
	c.serveMayUnlock(sf)
}

// pollMayUnlock releases c.mu for one call of the stream's WaitEvent.
func (c *Conn) pollMayUnlock(sf *subflow, r *stream.DirectRead) int {
	c.polled = sf
	c.mu.Unlock()
	n := sf.stream.WaitEvent(r)
	c.mu.Lock()
	c.polled = nil
	return n
}

// awaitAckMayUnlock is waitMayUnlock for a call that needs a header from the peer.
// That header may be behind data that nobody has read, so such data is buffered.
func (c *Conn) awaitAckMayUnlock(sf *subflow) {
	c.in.ackWaiters++
	progressed := c.receiveDeferred()
	if progressed {
		c.flushMayUnlock()
	} else {
		c.waitMayUnlock(sf)
	}
	c.in.ackWaiters--
}

// serveMayUnlock handles whatever has happened on sf.
func (c *Conn) serveMayUnlock(sf *subflow) {
	c.receive(sf)
	c.afterReceiveMayUnlock()
}

// afterReceiveMayUnlock does the work that received frames may have made possible
// or necessary, and wakes the blocked calls.
func (c *Conn) afterReceiveMayUnlock() {
	c.receiveDeferred()
	c.flushMayUnlock()
	c.wake()
}

// wake ends every wait.
func (c *Conn) wake() {
	if c.polled != nil {
		c.polled.stream.InterruptWait()
	}
	c.changed.Broadcast()
}

// wakeWhenDone ends every wait when ctx ends, unless stop has been called. It does
// not need c.mu.
func (c *Conn) wakeWhenDone(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.wake()
	})
}

// waker implements progress.Waker without adding exported methods to Conn.
type waker Conn

func (w *waker) Lock()   { w.mu.Lock() }
func (w *waker) Unlock() { w.mu.Unlock() }
func (w *waker) Wake()   { (*Conn)(w).wake() }
