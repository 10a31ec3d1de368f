// Package backoff computes the waits between attempts: exponential growth, and
// the jitter that keeps many clients from retrying at the same moment.
package backoff

import (
	"context"
	"math/rand/v2"
	"time"
)

// Next returns the delay that follows previous, which is zero before the first
// attempt. Delays begin at first and double until they reach limit.
func Next(previous, first, limit time.Duration) time.Duration {
	if previous > limit/2 {
		return limit
	}
	return min(max(2*previous, first), limit)
}

// Jitter returns a random duration of at least half of d and less than d.
func Jitter(d time.Duration) time.Duration { return Between(d/2, d) }

// Between returns a random duration of at least low and less than high. If there
// is none, it returns low.
func Between(low, high time.Duration) time.Duration {
	if high <= low {
		return low
	}
	return low + rand.N(high-low)
}

// Sleep waits for d. If ctx ends first, it returns the cause.
func Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
