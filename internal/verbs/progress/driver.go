// Package progress decides which goroutine polls a queue pair.
//
// Handing a completion from one goroutine to another costs more than a round
// trip on a fast network, so whoever is waiting polls. When nobody has waited
// for a moment a background goroutine takes over, because the peer's Reads,
// credits and keepalives must be served all the same.
package progress

import (
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const (
	// A queue pair goes unpolled for one or two of these before the background
	// takes over. Each costs a busy connection one visit.
	grace = 2 * time.Millisecond
	// longGrace replaces it for a Driver that is relaxed.
	longGrace = 16 * time.Millisecond
	// batch is the most completions that one poll takes.
	batch = 32
)

// A Handler owns a queue pair. Its methods are called with the Driver locked.
type Handler interface {
	// Complete consumes completions. It must not keep the slice.
	Complete(cs []verbs.Completion)
	// Fail is called once, after the last completion.
	Fail(err error)
}

// A Driver polls one queue pair. Its mutex also guards the Handler's state, and
// is held for every method but Init.
type Driver struct {
	sync.Mutex
	changed sync.Cond
	qp      verbs.QP
	handler Handler

	relaxed    bool // and the queue pair is autonomous
	polling    bool // a goroutine is in the queue pair's Poll or Wait
	background bool // that goroutine is ours
	stopped    bool
	followers  int // goroutines in Wait that would poll if they could

	pulse  *ticker     // stands in for timer, unless it is nil
	timer  *time.Timer // nil until it is needed
	armed  bool
	polled bool // there has been a poll since the last visit, or since timer was set

	completions [batch]verbs.Completion
}

// Init prepares d to poll qp for h.
func (d *Driver) Init(qp verbs.QP, h Handler) {
	d.changed.L = &d.Mutex
	d.qp, d.handler = qp, h
	if qp.Caps().RealTime {
		d.pulse = &pulse
	}
}

// Relax says whether the Handler can bear longer gaps between polls, and a lock
// that is kept while completions are at hand. Both then come, if the queue pair
// serves its peer without being polled.
func (d *Driver) SetLazyPolling(relaxed bool) {
	d.relaxed = relaxed && d.qp.Caps().Offloaded
	if d.pulse == nil {
		return
	}
	if d.pulse = &pulse; d.relaxed {
		d.pulse = &slowPulse
	}
}

// Start begins background polling. Call it once the connection is open.
func (d *Driver) Start() { d.arm() }

// Stop ends polling. The Handler is not called again.
func (d *Driver) Stop() {
	d.stopped = true
	if d.timer != nil {
		d.timer.Stop()
	}
	d.Wake()
}

// Wait returns once completions have been handled or Wake is called, and unlocks d
// if it has to wait. Like a condition variable's, it belongs in a loop.
func (d *Driver) Wait() {
	if d.CanPoll() {
		d.poll(true)
		d.arm()
		return
	}
	d.StopBackgroundPolling() // changing places now, while the answer is on its way, is free
	d.followers++
	d.changed.Wait()
	d.followers--
}

// Relieve asks the background goroutine to leave the polling to the caller.
func (d *Driver) StopBackgroundPolling() {
	if d.background {
		d.background = false
		d.qp.Interrupt()
	}
}

// Free reports whether a Wait would do the polling itself, in one call of the
// queue pair's Wait.
func (d *Driver) CanPoll() bool { return !d.polling && !d.stopped }

// Poll handles the completions that are ready, unless another goroutine is
// already waiting for them. It may unlock d meanwhile.
func (d *Driver) Poll() {
	if d.CanPoll() {
		d.poll(false)
		d.arm()
	}
}

// Sleep is Wait for what only another goroutine, calling Notify, can bring about.
func (d *Driver) Sleep() { d.changed.Wait() }

// Enter waits, as Sleep does, for the caller's turn.
func (d *Driver) Enter(t *Turn) error { return t.Enter(&d.changed) }

// Leave ends that turn.
func (d *Driver) Leave(t *Turn) { t.Leave(&d.changed) }

// Notify ends every Sleep.
func (d *Driver) Notify() { d.changed.Broadcast() }

// Wake ends every Wait and Sleep.
func (d *Driver) Wake() {
	if d.polling {
		d.qp.Interrupt()
	}
	d.changed.Broadcast()
}

func (d *Driver) poll(block bool) {
	var (
		n   int
		err error
	)
	d.polling = true
	if d.relaxed { // a look at an adapter's queue takes less time than unlocking
		n, err = d.qp.Poll(d.completions[:])
	}
	if n == 0 && err == nil && (block || !d.relaxed) {
		n, err = d.pollUnlocked(block)
	}
	// The handler may unlock d, so the slice stays ours until it is done.
	if n > 0 && !d.stopped {
		d.handler.Complete(d.completions[:n])
	}
	d.polling, d.polled = false, true
	if err != nil && !d.stopped {
		d.Stop()
		d.handler.Fail(err)
	}
	if d.followers > 0 {
		d.changed.Broadcast()
	}
}

func (d *Driver) pollUnlocked(block bool) (int, error) {
	d.Unlock()
	defer d.Lock()
	if block {
		return d.qp.Wait(d.completions[:])
	}
	return d.qp.Poll(d.completions[:])
}

func (d *Driver) arm() {
	if d.armed || d.stopped {
		return
	}
	if d.armed = true; d.pulse != nil && d.pulse.join(d) {
		return
	}
	if d.polled = false; d.timer == nil {
		d.timer = time.AfterFunc(grace, d.tend)
	} else {
		d.timer.Reset(grace)
	}
}

// visit is tend for a caller that must not wait.
func (d *Driver) visit() {
	if d.TryLock() {
		attended := d.attended()
		if d.Unlock(); attended {
			return
		}
	}
	go d.tend()
}

// attended reports whether somebody is polling, or has lately. If so, it sees to
// the next visit.
func (d *Driver) attended() bool {
	if !d.polling && !d.polled && !d.stopped {
		return false
	}
	// A goroutine that is polling arms d when it leaves.
	if d.armed, d.polled = false, false; !d.polling {
		d.arm()
	}
	return true
}

// tend polls for as long as nobody else wants to.
func (d *Driver) tend() {
	d.Lock()
	defer d.Unlock()
	if d.attended() {
		return
	}
	for d.armed, d.background = false, true; d.background && d.followers == 0 && !d.stopped; {
		d.poll(true)
	}
	d.background = false
	d.arm()
}
