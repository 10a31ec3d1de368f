package spin

import (
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// spent plays waits that each last for wait, and returns how many of them spun and for how long.
// No time passes, so the pause between the process's trials is left out.
func spent(a *Adaptive, waits int, wait time.Duration) (spins int, total time.Duration) {
	for range waits {
		nextTrial.Store(0)
		if !a.Begin(false) {
			continue
		}
		limit := a.limit()
		spins++
		total += min(wait, limit)
		a.record(min(wait, limit), wait <= limit)
	}
	return spins, total
}

func TestShortWaitsSpin(t *testing.T) {
	spins, _ := spent(new(Adaptive), 1000, time.Microsecond)
	require.Equal(t, 1000-minSkipped, spins)
}

func TestLongWaitsCostAlmostNothing(t *testing.T) {
	// The first ends within a spin, but later than parking would have.
	for _, wait := range []time.Duration{2 * parkCost, time.Millisecond} {
		const waits = 100_000
		_, total := spent(new(Adaptive), waits, wait)
		require.Less(t, total/waits, parkCost/20)
	}
}

func TestOneLongWaitDoesNotStopTheSpinning(t *testing.T) {
	var a Adaptive
	spent(&a, 100, time.Microsecond)
	spent(&a, 1, time.Second)
	spins, _ := spent(&a, 100, time.Microsecond)
	require.Equal(t, 100, spins)
}

func TestSpinningResumesAfterAQuietTime(t *testing.T) {
	var a Adaptive
	spent(&a, 100_000, time.Second)
	spins, _ := spent(&a, maxSkipped+100, time.Microsecond)
	require.GreaterOrEqual(t, spins, 100)
}

func TestAnInvitationIsNotPassedBack(t *testing.T) {
	var first, second Adaptive
	spent(&first, minSkipped+1, parkCost)
	require.True(t, first.Invites())
	require.True(t, second.Begin(first.Invites()))
	require.False(t, second.Invites())
}

func TestAFailedTrialHoldsBackTheOthers(t *testing.T) {
	var a Adaptive
	began := time.Since(epoch)
	spent(&a, minSkipped+1, time.Second)
	require.GreaterOrEqual(t, time.Duration(nextTrial.Load()), began+trialPause)

	nextTrial.Store(int64(time.Since(epoch) + time.Hour))
	require.False(t, new(Adaptive).Begin(true))
}

func TestTheOnlyProcessorIsNotSpunOn(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for processors, want := range map[int]bool{1: false, 2: true} {
		runtime.GOMAXPROCS(processors)
		nextTrial.Store(0)
		var a Adaptive
		require.Equal(t, want, a.Begin(true) && a.Spin(func() bool { return true }))
	}
}
