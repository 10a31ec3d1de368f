package spin

import (
	"runtime"
	"sync/atomic"
	"time"
)

const (
	// parkCost is about the processor time that it takes to park a goroutine and to wake it
	// from another process. A spin that ends sooner has saved the difference.
	parkCost = 15 * time.Microsecond
	// maxSpin bounds one spin. It is long enough for a parked peer to wake up and answer.
	maxSpin = 60 * time.Microsecond
	// maxCredit bounds the savings, and so what is wasted once spinning has stopped paying.
	maxCredit = 3 * maxSpin
	// tightSpin is how long a spin keeps the processor before it begins to yield.
	tightSpin = 3 * time.Microsecond

	// After each trial that fails, twice as many waits go without spinning.
	minSkipped, maxSkipped = 4, 512
	// trialPause is the time after a failed trial in which the process begins no other. It
	// bounds the waste of many connections together.
	trialPause = 2 * time.Millisecond
)

var (
	// spinners counts the goroutines in Adaptive.Spin, and maxSpinners bounds them.
	spinners, maxSpinners atomic.Int32
	// nextTrial is the earliest time for a trial, counted from epoch.
	nextTrial atomic.Int64
	epoch     = time.Now()
)

// An Adaptive decides whether one waiter spins before it parks. It spins while it has credit,
// which is the time that earlier spins have saved. A waiter that has none gets a little now
// and then, for a trial. The zero value is ready.
type Adaptive struct {
	credit time.Duration
	// onTrial means that the credit has not been full since it was last given.
	onTrial bool
	// invited means that the trial was the peer's idea.
	invited bool
	// skipped counts the waits since the credit ran out, and toSkip is how many have to pass.
	skipped, toSkip int
}

// Begin reports whether this wait should spin. Two ends that wait for each other gain only
// if both spin, so peerInvites begins a trial early.
func (a *Adaptive) Begin(peerInvites bool) bool {
	if a.credit > 0 {
		return true
	}
	a.skipped++
	due := a.skipped > max(a.toSkip, minSkipped)
	if (!due && !peerInvites) || int64(time.Since(epoch)) < nextTrial.Load() {
		return false
	}
	// One processor is left for Go's poller, which runs only where there is nothing else to do.
	maxSpinners.Store(int32(runtime.GOMAXPROCS(0) - 1))
	a.credit, a.onTrial, a.invited = maxSpin, true, peerInvites
	return true
}

// Invites reports whether the peer should be asked to spin too.
func (a *Adaptive) Invites() bool { return a.credit > 0 && a.onTrial && !a.invited }

// Spin calls ready until that returns true or the time is up, and returns its last result.
// Begin must have returned true.
func (a *Adaptive) Spin(ready func() bool) bool {
	defer spinners.Add(-1)
	if spinners.Add(1) > maxSpinners.Load() {
		a.record(parkCost, false) // so that a waiter which never gets a processor stops asking
		return false
	}
	const checksPerClock = 32
	var loop Loop
	began, limit := time.Since(epoch), a.limit()
	for spent := time.Duration(0); ; spent = time.Since(epoch) - began {
		for range checksPerClock {
			if ready() {
				a.record(spent, true)
				return true
			}
		}
		if spent >= limit {
			a.record(limit, false)
			return false
		}
		if spent >= tightSpin {
			loop.Yield()
		}
	}
}

func (a *Adaptive) limit() time.Duration { return min(a.credit, maxSpin) }

// record charges the time of a spin to the credit, and adds what it saved if the wait ended.
func (a *Adaptive) record(spent time.Duration, ended bool) {
	a.credit -= min(spent, maxSpin) // any more was taken by others, while this goroutine did not run
	if ended {
		a.credit = min(a.credit+parkCost, maxCredit)
	}
	switch {
	case a.credit == maxCredit:
		a.onTrial, a.toSkip = false, 0
	case a.credit <= 0:
		a.skipped = 0
		if a.onTrial {
			a.toSkip = min(max(2*a.toSkip, minSkipped), maxSkipped)
			nextTrial.Store(int64(time.Since(epoch) + trialPause))
		}
	}
}
