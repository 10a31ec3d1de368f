package datagram

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestTimingDividesTheFailureTimeout(t *testing.T) {
	o := verbs.Options{FailureTimeout: 32 * time.Second}
	want := timing{
		probeAfter:   8 * time.Second,
		probeTimeout: 22 * time.Second,
		firstRetry:   time.Second,
		maxRetry:     4 * time.Second,
	}
	require.Equal(t, want, newTiming(o))

	o.Timers.CM.ResponseTimeout = 5 * time.Second
	want.firstRetry = 5 * time.Second
	want.maxRetry = 5 * time.Second
	require.Equal(t, want, newTiming(o))
}

func TestJitterOnlyShortens(t *testing.T) {
	require.Zero(t, jitter(0))
	// With 16 ns there are eight possible results, so 1,000 draws find them all.
	seen := make(map[time.Duration]bool)
	for range 1000 {
		d := jitter(16)
		require.GreaterOrEqual(t, d, time.Duration(8))
		require.LessOrEqual(t, d, time.Duration(15))
		seen[d] = true
	}
	require.Len(t, seen, 8)
}
