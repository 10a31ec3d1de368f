// Package progress decides which goroutine polls a queue pair.
//
// Handing a completion from one goroutine to another costs more than a round
// trip on a fast network, so the goroutine that is waiting does the polling. When
// nobody has waited for a moment a background goroutine takes over, because the
// peer's Reads, credits and keepalives must still be served.
//
// A [Driver]'s mutex is the main lock of its connection. A ticker's mutex is
// taken after it. Each of the two tickers has a goroutine while any driver waits
// for it, and each driver has one while it polls in the background.
package progress

import (
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const (
	// checkInterval is how often a driver checks that somebody is polling. A queue
	// pair goes unpolled for one or two intervals before the background takes over.
	checkInterval = 2 * time.Millisecond
	// lazyCheckInterval replaces checkInterval after SetLazyPolling.
	lazyCheckInterval = 16 * time.Millisecond
	// batchSize is the most completions that one poll takes.
	batchSize = 16
	// maxCatchUpPolls bounds CatchUp, which a busy peer could keep going for ever.
	maxCatchUpPolls = 32
)

// A Handler owns a queue pair. Its methods are called with the Driver locked, and
// may unlock it for a while.
type Handler interface {
	// Complete consumes completions. It must not keep the slice.
	Complete(cs []verbs.Completion)
	// Fail is called once, after the last completion.
	Fail(err error)
}

// A Driver polls one queue pair. Its mutex also guards the Handler's state. The
// caller holds it for every method except Init.
type Driver struct {
	sync.Mutex
	changed sync.Cond
	qp      verbs.QP
	handler Handler

	lazy       bool // SetLazyPolling is in force
	polling    bool // some goroutine is in the queue pair's Poll or Wait
	background bool // the background goroutine is running, and has not been asked to stop
	stopped    bool
	waiters    int    // goroutines in Wait that would poll if nobody else were polling
	polls      uint64 // counts the polls that have ended

	ticker         *ticker     // schedules the idle check, unless it is nil or fails
	timer          *time.Timer // schedules it otherwise, and is nil until then
	pollIfIdleFunc func()      // pollIfIdle, bound once so that starting it does not allocate
	checkScheduled bool
	polledRecently bool // there has been a poll since the last check, or since timer was set

	completions [batchSize]verbs.Completion
}

// Init prepares d to poll qp for h.
func (d *Driver) Init(qp verbs.QP, h Handler) {
	d.changed.L = &d.Mutex
	d.qp, d.handler = qp, h
	d.pollIfIdleFunc = d.pollIfIdle
	if qp.Caps().RealTime {
		d.ticker = &normalTicker
	}
}

// SetLazyPolling makes polling cheaper on a queue pair that a device serves by
// itself, and does nothing on others. The idle check then runs every 16 ms instead
// of every 2 ms, and d stays locked during polls that do not block.
func (d *Driver) SetLazyPolling(lazy bool) {
	d.lazy = lazy && d.qp.Caps().Offloaded
	switch {
	case d.ticker == nil:
	case d.lazy:
		d.ticker = &lazyTicker
	default:
		d.ticker = &normalTicker
	}
}

// Start begins background polling. Call it once the connection is open.
func (d *Driver) Start() { d.scheduleCheck() }

// Stop ends polling. The Handler is not called again.
func (d *Driver) Stop() {
	d.stopped = true
	if d.timer != nil {
		d.timer.Stop()
	}
	d.Wake()
}

// Wait returns once completions have been handled or Wake is called. It unlocks d
// while it waits. Like the Wait of a sync.Cond, it belongs in a loop.
func (d *Driver) Wait() {
	if d.CanPoll() {
		d.poll(true)
		d.scheduleCheck()
		return
	}
	// Taking over from the background now costs nothing, because the caller is
	// waiting for the network anyway.
	d.StopBackgroundPolling()
	d.waiters++
	d.changed.Wait()
	d.waiters--
}

// StopBackgroundPolling asks the background goroutine to leave the polling to the
// caller. It does not wait for that.
func (d *Driver) StopBackgroundPolling() {
	if d.background {
		d.background = false
		d.qp.Interrupt()
	}
}

// CanPoll reports whether a call of Wait would poll by itself, in one call of the
// queue pair's Wait.
func (d *Driver) CanPoll() bool { return !d.polling && !d.stopped }

// Poll handles the completions that are ready, unless another goroutine is
// already polling. It may unlock d meanwhile.
func (d *Driver) Poll() {
	if d.CanPoll() {
		d.poll(false)
		d.scheduleCheck()
	}
}

// CatchUp handles the completions that are ready. Unlike Poll, it does not leave them
// to a goroutine that is parked on the queue pair and has yet to wake up. It never
// waits for the network, and may unlock d meanwhile.
func (d *Driver) CatchUp() {
	for seen := d.polls; d.polling && d.polls == seen && !d.stopped; {
		d.qp.Interrupt()
		d.Wait()
	}
	for i := 0; i < maxCatchUpPolls && d.CanPoll(); i++ {
		if d.poll(false) == 0 {
			break
		}
	}
	d.scheduleCheck()
}

// Sleep waits for Notify or Wake without polling. It unlocks d while it waits.
func (d *Driver) Sleep() { d.changed.Wait() }

// Enter waits for the caller's turn without polling. It unlocks d while it waits.
func (d *Driver) Enter(t *Turn) error { return t.Enter(&d.changed) }

// Leave ends the turn that Enter began.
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

// poll takes one batch of completions to the Handler, and returns their number. It may
// unlock d meanwhile.
func (d *Driver) poll(block bool) (n int) {
	var err error
	d.polling = true
	if d.lazy {
		// Reading a device's completion queue takes less time than unlocking.
		n, err = d.qp.Poll(d.completions[:])
	}
	if n == 0 && err == nil && (block || !d.lazy) {
		n, err = d.pollUnlocked(block)
	}
	// The Handler may unlock d. polling stays set until it returns, so that no
	// other goroutine overwrites the completions.
	if n > 0 && !d.stopped {
		d.handler.Complete(d.completions[:n])
	}
	d.polling = false
	d.polledRecently = true
	d.polls++
	if err != nil && !d.stopped {
		d.Stop()
		d.handler.Fail(err)
	}
	if d.waiters > 0 {
		d.changed.Broadcast()
	}
	return n
}

// pollUnlocked unlocks d for one call of the queue pair's Wait or Poll.
func (d *Driver) pollUnlocked(block bool) (int, error) {
	d.Unlock()
	defer d.Lock()
	if block {
		return d.qp.Wait(d.completions[:])
	}
	return d.qp.Poll(d.completions[:])
}

// scheduleCheck arranges for the next idle check, unless one is already due.
func (d *Driver) scheduleCheck() {
	if d.checkScheduled || d.stopped {
		return
	}
	d.checkScheduled = true
	if d.ticker != nil && d.ticker.add(d) {
		return
	}
	d.polledRecently = false
	if d.timer == nil {
		d.timer = time.AfterFunc(checkInterval, d.pollIfIdleFunc)
	} else {
		d.timer.Reset(checkInterval)
	}
}

// tick runs the idle check for a ticker. It never blocks, because the ticker has
// other drivers to check.
func (d *Driver) tick() {
	if d.TryLock() {
		idle := d.checkIdle()
		d.Unlock()
		if !idle {
			return
		}
	}
	go d.pollIfIdleFunc()
}

// checkIdle reports whether the background must take over, because nobody has
// polled lately. If not, it makes sure that there will be another check.
func (d *Driver) checkIdle() bool {
	if !d.polling && !d.polledRecently && !d.stopped {
		return true
	}
	d.checkScheduled = false
	d.polledRecently = false
	// A goroutine that is polling schedules the next check when it finishes.
	if !d.polling {
		d.scheduleCheck()
	}
	return false
}

// pollIfIdle is the background goroutine. It polls until another goroutine wants to.
func (d *Driver) pollIfIdle() {
	d.Lock()
	defer d.Unlock()
	if !d.checkIdle() {
		return
	}
	d.checkScheduled = false
	d.background = true
	for d.background && d.waiters == 0 && !d.stopped {
		d.poll(true)
	}
	d.background = false
	d.scheduleCheck()
}
