package progress

import (
	"sync"
	"time"
)

// A Waker is a lock whose holder can wake the goroutines that wait under it.
type Waker interface {
	sync.Locker
	Wake()
}

// A Deadline is a time at which waiters are woken. The zero value never
// expires. Its methods are called with the Waker locked.
type Deadline struct {
	at      time.Time
	timer   *time.Timer
	expired bool
}

// Expired reports whether the deadline has passed, without reading the clock.
func (d *Deadline) Expired() bool { return d.expired }

// Set moves the deadline to t, or removes it if t is zero. w is the same on
// every call.
func (d *Deadline) Set(w Waker, t time.Time) {
	d.at = t
	d.expired = false
	if d.timer != nil {
		d.timer.Stop()
	}
	d.check(w)
}

// check wakes the waiters if the deadline has passed, and otherwise sets the timer.
// It reads the clock, because a timer that Set stopped may have fired already.
func (d *Deadline) check(w Waker) {
	if d.at.IsZero() || d.expired {
		return
	}
	switch left := time.Until(d.at); {
	case left <= 0:
		d.expired = true
		w.Wake()
	case d.timer != nil:
		d.timer.Reset(left)
	default:
		d.timer = time.AfterFunc(left, func() {
			w.Lock()
			defer w.Unlock()
			d.check(w)
		})
	}
}
