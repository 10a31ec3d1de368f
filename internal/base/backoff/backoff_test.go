package backoff

import (
	"context"
	"errors"
	"math"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestNextDoublesUpToTheLimit(t *testing.T) {
	var delay time.Duration
	for _, want := range []time.Duration{10, 20, 40, 80, 100, 100} {
		delay = Next(delay, 10, 100)
		require.Equal(t, want, delay)
	}
	require.EqualValues(t, 5, Next(0, 10, 5))
	require.EqualValues(t, math.MaxInt64, Next(math.MaxInt64-1, 10, math.MaxInt64), "doubling overflowed")
}

func TestJitterCoversTheUpperHalf(t *testing.T) {
	seen := map[time.Duration]bool{}
	for range 1000 {
		seen[Jitter(8)] = true
	}
	require.Equal(t, map[time.Duration]bool{4: true, 5: true, 6: true, 7: true}, seen)
	require.Zero(t, Jitter(0))
}

func TestSleepEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cause := errors.New("cause")
		ctx, cancel := context.WithTimeoutCause(t.Context(), 3*time.Second, cause)
		defer cancel()
		start := time.Now()
		require.NoError(t, Sleep(ctx, 2*time.Second))
		require.Equal(t, 2*time.Second, time.Since(start))
		require.ErrorIs(t, Sleep(ctx, 2*time.Second), cause)
		require.Equal(t, 3*time.Second, time.Since(start))
	})
}
