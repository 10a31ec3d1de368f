package endpoint

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// runBursts posts and collects n Writes, several times in each of three trim intervals.
// It returns the number of tasks that e has left.
func runBursts(t *testing.T, e *Endpoint, n int) int {
	for range 12 {
		require.NoError(t, e.Post(repeat(Work{Op: OpWrite}, n)))
		collect(t, e, n)
		time.Sleep(trimInterval / 4)
	}
	e.driver.Lock()
	defer e.driver.Unlock()
	return len(e.tasks.free)
}

func TestTaskPoolFollowsTheWorkInSoftware(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := start(t, newFakeQP().autoComplete(verbs.OpWrite))
		require.Equal(t, 100, runBursts(t, e, 100))
		require.Equal(t, 30, runBursts(t, e, 30))
		require.Equal(t, 1, runBursts(t, e, 1))
		require.Equal(t, 100, runBursts(t, e, 100))
		require.Zero(t, runBursts(t, e, 0))
		e.driver.Lock()
		defer e.driver.Unlock()
		require.False(t, e.tasks.timerSet)
		require.Zero(t, cap(e.sends.requests))
	})
}

func TestTaskPoolNeverShrinksOnAnAdapter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		qp := newFakeQP().autoComplete(verbs.OpWrite)
		qp.caps.Unregistered = false
		e := start(t, qp)
		require.Equal(t, 100, runBursts(t, e, 100))
		require.Equal(t, 100, runBursts(t, e, 0))
	})
}
