package stream

import "time"

// A checkTimer runs a check on a stream later, if the stream is then still open.
// Unlike a progress.Deadline, it never runs the check from the call that starts it.
type checkTimer struct {
	timer   *time.Timer
	pending bool
}

// start has check called after d, with c locked. check must be the same on every call.
func (t *checkTimer) start(d time.Duration, c *Conn, check func(*Conn)) {
	t.pending = true
	if t.timer != nil {
		t.timer.Reset(d)
		return
	}
	t.timer = time.AfterFunc(d, func() {
		c.driver.Lock()
		defer c.driver.Unlock()
		t.pending = false
		if c.err == nil && !c.closing.closed() {
			check(c)
			c.flushControlMayUnlock()
		}
	})
}

// free drops the runtime's timer, unless it is in use.
func (t *checkTimer) free() {
	if !t.pending {
		t.timer = nil
	}
}

// timers returns all of a stream's check timers.
func (c *Conn) timers() [5]*checkTimer {
	return [...]*checkTimer{&c.idle.timer, &c.trim.timer, &c.spill.timer, &c.out.held.timer, &c.out.proofs.timer}
}

func (t *checkTimer) stop() {
	if t.timer != nil {
		t.timer.Stop()
	}
}
