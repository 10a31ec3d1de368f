package closing

import (
	"context"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// The limits on the closes that linger in one process.
const (
	// MaxLingering is the most closes. Those that have only their end to deliver
	// are refused from maxLingeringEnds on, which keeps room for those with data.
	MaxLingering     = 4096
	maxLingeringEnds = MaxLingering * 3 / 4
	// MaxLingeringBytes is the most unproven data.
	MaxLingeringBytes = 256 << 20
)

// Stats count the closes of the process.
type Stats struct {
	// Lingering counts the closes that are in the background now.
	Lingering int64
	// Abandoned counts those that ended there with data unproven, or that had such
	// data and found no room there.
	Abandoned int64
}

// The closes of the process. Those inside testing/synctest bubbles are kept apart,
// because nobody can wait for what runs on another clock.
var realCloses, virtualCloses set

// InVirtualTime reports whether the caller is inside a testing/synctest bubble. Only
// there does the time lack a monotonic reading, which Round(0) strips.
func InVirtualTime() bool {
	now := time.Now()
	return now == now.Round(0) //nolint:staticcheck // Equal would ignore that reading
}

// currentSet returns the closes that run on the caller's clock.
func currentSet() *set {
	if InVirtualTime() {
		return &virtualCloses
	}
	return &realCloses
}

// A set counts the closes in progress.
type set struct {
	mu      sync.Mutex
	stats   Stats
	bytes   int64 // what was unproven when the lingering closes were admitted
	series  series
	callers int // calls of Finish in progress
}

// ReadStats returns the counters.
func ReadStats() Stats {
	s := currentSet()
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.stats
}

// Wait returns once no close is in progress, here or in a back end, or with the error of
// ctx. It polls, because a channel must not be shared between testing/synctest bubbles.
func Wait(ctx context.Context) error {
	var interval time.Duration
	for !currentSet().empty() {
		interval = backoff.Next(interval, time.Millisecond, maxCheck)
		select {
		case <-time.After(interval):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func (s *set) empty() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	backEndsDone := s == &virtualCloses || verbs.Lingering.Len() == 0
	return s.callers == 0 && s.stats.Lingering == 0 && backEndsDone
}

func (s *set) enter() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.callers++
}

func (s *set) leave() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.callers--
}

// admit makes room for a close to linger with so many bytes, if it can.
func (s *set) admit(unproven int64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if unproven == 0 && s.stats.Lingering >= maxLingeringEnds {
		return false
	}
	if s.stats.Lingering >= MaxLingering || s.bytes+unproven > MaxLingeringBytes {
		s.stats.Abandoned++
		return false
	}
	s.stats.Lingering++
	s.bytes += unproven
	return true
}

// remove ends the lingering of a close that was admitted with so many bytes.
func (s *set) remove(admitted int64, abandoned bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stats.Lingering--
	s.bytes -= admitted
	if abandoned {
		s.stats.Abandoned++
	}
}
