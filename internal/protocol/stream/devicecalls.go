package stream

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
)

// deviceCalls runs the calls that register memory, deregister it and close the queue
// pair. On a device each is a system call that may wait for firmware or for pages, so
// it gets a goroutine of its own. Neither the stream's lock nor a call with a deadline
// then waits for it.
type deviceCalls struct {
	conn *Conn
	// slow is false in software, where these calls are cheaper than a goroutine.
	slow bool
	// releasing counts the calls in progress that free something.
	releasing int
}

// run calls f, and then calls done with the lock held. Both have been called when
// run returns, unless calls are slow. run never drops the lock.
func (d *deviceCalls) run(f, done func()) {
	if !d.slow {
		f()
		done()
		return
	}
	go func() {
		f()
		c := d.conn
		c.driver.Lock()
		defer c.driver.Unlock()
		done()
		c.driver.Wake()
	}()
}

// release is like run, for a call that awaitRelease waits for.
func (d *deviceCalls) release(closeFunc func() error, done func()) {
	d.releasing++
	d.run(func() {
		_ = closeFunc() // it fails only if the device has gone
	}, func() {
		done()
		d.releasing--
	})
}

// useNewMemoryMayUnlock makes use of a window or bounce buffer that run has just
// delivered. If calls are not slow, the code that asked for it is still running, and
// does that itself.
func (d *deviceCalls) useNewMemoryMayUnlock() {
	if c := d.conn; d.slow && c.err == nil {
		c.scheduleIdleCheck()
		c.flushControlMayUnlock()
		c.notifyObserverMayUnlock()
	}
}

// awaitRelease waits until a failed stream has freed its queue pair and memory, so
// that the next stream can have them. It does not wait for a registration, and it
// gives up after the failure timeout. It drops the lock.
func (c *Conn) awaitRelease() {
	if c.device.releasing == 0 {
		return
	}
	var deadline progress.Deadline
	deadline.Set(&c.driver, time.Now().Add(c.timeout))
	defer deadline.Set(&c.driver, time.Time{})
	for c.device.releasing > 0 && !deadline.Expired() {
		c.driver.Sleep()
	}
}
