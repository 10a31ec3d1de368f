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
	maxSpin = 4 * parkCost
	// maxCredit bounds the savings, and so what is wasted once spinning has stopped paying.
	maxCredit = 3 * maxSpin

	// After each trial that fails, twice as many waits go without spinning.
	minSkipped, maxSkipped = 4, 512
	// trialPause is the time after a failed trial in which the process begins no other. It
	// bounds the waste of many connections together.
	trialPause = 32 * maxSpin
)

var (
	// spinners counts the goroutines in an adaptive spin, and maxSpinners bounds them.
	spinners, maxSpinners atomic.Int32
	// waits counts the adaptive waits of the process, and may wrap.
	waits atomic.Uint32
	// nextTrial is the earliest time for a trial.
	nextTrial atomic.Int64
)

// Never is a value of Policy.Fixed.
const Never = -1

// A Policy decides whether one waiter spins before it parks. By default it spins while it has
// credit, which is the time that earlier spins have saved. A waiter that has none gets a little
// now and then, for a trial. The zero value is ready.
type Policy struct {
	// Fixed, if positive, is how long every wait spins, whether or not that pays. If it is negative,
	// no wait spins.
	Fixed   time.Duration
	yielder yielder

	credit time.Duration
	// onTrial means that the credit has not been full since it was last given.
	onTrial bool
	// skipped counts the waits since the credit ran out, and toSkip is how many have to pass.
	skipped, toSkip uint16
	// lastWait is what waits counted at this waiter's last wait.
	lastWait uint32
	rhythm   rhythm
}

// Spin calls ready until that returns true, or for as long as seems worth it, which may be not
// at all. It reports whether ready returned true. If not, the caller parks.
func (p *Policy) Spin(ready func() bool) bool {
	switch {
	case p.Fixed < 0:
		return false
	case p.Fixed > 0:
		return p.yielder.spin(p.Fixed, ready)
	}
	rivals := p.countRivals()
	if p.credit <= 0 && !p.beginTrial(now()) {
		return false
	}
	defer spinners.Add(-1)
	// A processor that has other work does not sleep when this goroutine parks, so that costs little.
	if limit := maxSpinners.Load(); spinners.Add(1) > limit || rivals >= uint32(limit) {
		p.record(parkCost, false) // so that a waiter which never gets a processor stops asking
		return false
	}
	spent, ended := spinBriefly(p.limit(), ready)
	p.record(spent, ended)
	return ended
}

// countRivals counts this wait, and returns how many others have begun since this waiter's last.
// That is about how many other waiters are as busy.
func (p *Policy) countRivals() uint32 {
	previous := p.lastWait
	p.lastWait = waits.Add(1)
	return p.lastWait - previous - 1
}

func (p *Policy) limit() time.Duration { return min(p.credit, maxSpin) }

// beginTrial counts a wait that has no credit, and reports whether it has been given some.
func (p *Policy) beginTrial(at time.Duration) bool {
	p.skipped = min(p.skipped+1, maxSkipped+1)
	// Two ends that wait for each other gain only if both spin, so one joins the other's trial.
	peerSpins := p.rhythm.quickens(at)
	due := p.skipped > max(p.toSkip, minSkipped)
	if (!due && !peerSpins) || int64(at) < nextTrial.Load() {
		return false
	}
	// One processor is left for Go's poller, which runs only where there is nothing else to do.
	maxSpinners.Store(int32(runtime.GOMAXPROCS(0) - 1))
	p.credit, p.onTrial = maxSpin, true
	p.rhythm.last = 0 // the waits that spin are not recorded
	return true
}

// record charges the time of a spin to the credit, and adds what it saved if the wait ended.
func (p *Policy) record(spent time.Duration, ended bool) {
	p.credit -= min(spent, maxSpin) // any more was taken by others, while this goroutine did not run
	if ended {
		p.credit = min(p.credit+parkCost, maxCredit)
	}
	switch {
	case p.credit == maxCredit:
		p.onTrial, p.toSkip = false, 0
	case p.credit <= 0:
		p.skipped = 0
		if p.onTrial {
			p.toSkip = min(max(2*p.toSkip, minSkipped), maxSkipped)
			nextTrial.Store(int64(now() + trialPause))
		}
	}
}

// A rhythm follows the time from one wait to the next, while a waiter parks.
type rhythm struct {
	last, usual time.Duration
	quick       uint8 // how many waits in a row have come early
}

// quickens records a wait, and reports whether a brisk exchange has just become quicker still,
// as it does when the peer begins to spin.
func (r *rhythm) quickens(at time.Duration) bool {
	const brisk, quickWaits = 2 * maxSpin, 2
	interval := at - r.last
	r.last = at
	if interval > brisk {
		r.quick = 0
		return false
	}
	if interval < r.usual*7/8 {
		r.quick++
	} else {
		r.quick = 0
	}
	r.usual += (interval - r.usual) / 16
	return r.quick >= quickWaits
}
