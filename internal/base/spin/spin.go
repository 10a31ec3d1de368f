// Package spin decides whether a goroutine that waits for a peer polls for a moment before it
// parks, and runs that loop. Waking a parked goroutine is most of a round trip on a fast path.
package spin

import (
	"runtime"
	"time"
)

var epoch = time.Now()

// now is negative in the virtual time of testing/synctest, where no trial therefore begins.
func now() time.Duration { return time.Since(epoch) }

// spinBriefly calls ready until that returns true, or for limit. It returns the time that it
// took, and the last result. It keeps the processor, because where every processor is busy, one
// that has been yielded is lost for milliseconds.
func spinBriefly(limit time.Duration, ready func() bool) (spent time.Duration, ended bool) {
	began := now()
	for !ready() {
		spent = now() - began
		if spent >= limit {
			return spent, false
		}
	}
	return spent, true
}

const (
	// yieldInterval is how often a long spin lets other processes run, if none did the last time.
	yieldInterval = parkCost / 2
	// emptyYield is longer than a yield takes when no other process runs.
	emptyYield = parkCost / 4
	// goschedInterval is how often a long spin lets other goroutines run. Go's scheduler costs far
	// more to enter than the system's, because it may wake a thread.
	goschedInterval = 2 * parkCost
)

// A yielder runs the spins that the user has asked for. They may be long, and the peer may be
// waiting for this very processor.
type yielder struct {
	// shared means that another process ran during the last yield.
	shared bool
}

// spin calls ready until that returns true, or for limit, and returns the last result.
func (y *yielder) spin(limit time.Duration, ready func() bool) bool {
	began := now()
	for lastGosched := began; ; {
		interval := yieldInterval
		if y.shared {
			interval = 0
		}
		if _, ended := spinBriefly(min(interval, limit), ready); ended {
			return true
		}
		at := now()
		switch {
		case at-began >= limit:
			return false
		case at-lastGosched >= goschedInterval:
			lastGosched = at
			runtime.Gosched()
		default:
			yieldThread()
			y.shared = now()-at > emptyYield
		}
	}
}
