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
	// A long spin lets other goroutines run after so many yields, which come sooner on a shared
	// processor. Go's scheduler costs far more to enter than the system's, since it may wake a thread.
	yieldsPerGosched, sharedYieldsPerGosched = 4, 16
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
	for yields := 1; ; yields++ {
		interval, perGosched := yieldInterval, yieldsPerGosched
		if y.shared {
			interval, perGosched = 0, sharedYieldsPerGosched
		}
		if _, ended := spinBriefly(min(interval, limit), ready); ended {
			return true
		}
		at := now()
		if at-began >= limit {
			return false
		}
		yieldThread()
		y.shared = now()-at > emptyYield
		if yields%perGosched == 0 {
			runtime.Gosched()
		}
	}
}
