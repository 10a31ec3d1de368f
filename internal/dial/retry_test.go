package dial_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// requireBackoff checks the waits between tries. Each must be at least half of its
// backoff and less than all of it. The last of backoffs holds for all later waits.
func requireBackoff(t *testing.T, tries []try, backoffs ...time.Duration) (waits []time.Duration) {
	t.Helper()
	require.Greater(t, len(tries), len(backoffs)+1)
	for i := range len(tries) - 1 {
		wait := tries[i+1].at.Sub(tries[i].at)
		backoff := backoffs[min(i, len(backoffs)-1)]
		require.GreaterOrEqual(t, wait, backoff/2, "wait %d", i)
		require.Less(t, wait, backoff, "wait %d", i)
		waits = append(waits, wait)
	}
	return waits
}

func TestBackoffDoublesUpToASixteenthOfTheTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDial(fails(errLostQuery))
		d.Options.FailureTimeout = 1600 * ms
		r := d.race(t.Context())
		assert.Equal(t, 1600*ms, r.took)
		assert.Equal(t, errLostQuery, onlyFailure(t, r.err))

		waits := requireBackoff(t, d.fakes[0].tried(), 10*ms, 20*ms, 40*ms, 80*ms, 100*ms)
		assert.Equal(t, waits, d.trace.delays[:len(waits)], "the tracer is told each wait")
		assert.Len(t, d.trace.failed, 1, "retries are one attempt")
	})
}

func TestRetriesEndAtASuccessOrAPermanentError(t *testing.T) {
	for _, third := range []error{nil, errNoListener} {
		synctest.Test(t, func(t *testing.T) {
			d := newFakeDial(func(_ context.Context, n int) error {
				return []error{errLostQuery, &verbs.RejectError{Reason: verbs.RejectStale}, third}[n-1]
			})
			assert.ErrorIs(t, d.race(t.Context()).err, third)
			assert.Len(t, d.fakes[0].tried(), 3)
		})
	}
}
