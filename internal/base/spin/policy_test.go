package spin

import (
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

// A waiter plays waits in virtual time. The pause between the process's trials is left out.
type waiter struct {
	Policy
	clock time.Duration
}

// play plays n waits that each last for wait, and returns how many of them spun and for how long.
func (w *waiter) play(n int, wait time.Duration) (spins int, total time.Duration) {
	for range n {
		nextTrial.Store(0)
		w.clock += wait
		if w.credit <= 0 && !w.beginTrial(w.clock) {
			continue
		}
		limit := w.limit()
		spins++
		total += min(wait, limit)
		w.record(min(wait, limit), wait <= limit)
	}
	return spins, total
}

func TestShortWaitsSpin(t *testing.T) {
	spins, _ := new(waiter).play(1000, time.Microsecond)
	require.Equal(t, 1000-minSkipped, spins)
}

func TestLongWaitsCostAlmostNothing(t *testing.T) {
	// The first ends within a spin, but later than parking would have.
	for _, wait := range []time.Duration{2 * parkCost, time.Millisecond} {
		const n = 100_000
		_, total := new(waiter).play(n, wait)
		require.Less(t, total/n, parkCost/20)
	}
}

func TestOneLongWaitDoesNotStopTheSpinning(t *testing.T) {
	var w waiter
	w.play(100, time.Microsecond)
	w.play(1, time.Second)
	spins, _ := w.play(100, time.Microsecond)
	require.Equal(t, 100, spins)
}

func TestSpinningResumesAfterAQuietTime(t *testing.T) {
	var w waiter
	w.play(100_000, time.Second)
	spins, _ := w.play(maxSkipped+100, time.Microsecond)
	require.GreaterOrEqual(t, spins, 100)
}

func TestAWaiterJoinsThePeersTrial(t *testing.T) {
	var w waiter
	const bothParked, peerSpins = 3 * parkCost, 2 * parkCost
	w.play(10_000, bothParked)
	for w.skipped != maxSkipped/2 {
		w.play(1, bothParked)
	}
	spins, _ := w.play(3, bothParked)
	require.Zero(t, spins)
	spins, _ = w.play(3, peerSpins)
	require.Equal(t, 2, spins)
}

func TestAFailedTrialHoldsBackTheOthers(t *testing.T) {
	began := now()
	new(waiter).play(minSkipped+1, time.Second)
	require.GreaterOrEqual(t, time.Duration(nextTrial.Load()), began+trialPause)

	other := Policy{skipped: maxSkipped}
	require.False(t, other.beginTrial(began))
	require.True(t, other.beginTrial(time.Duration(nextTrial.Load())))
}

func TestTheOnlyProcessorIsNotSpunOn(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for processors, want := range map[int]bool{1: false, 2: true} {
		runtime.GOMAXPROCS(processors)
		nextTrial.Store(0)
		p := Policy{skipped: maxSkipped, lastWait: waits.Load()}
		require.Equal(t, want, p.Spin(func() bool { return true }))
	}
}

func TestMoreBusyWaitersThanProcessorsDoNotSpin(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	for busy, want := range map[int]bool{3: true, 4: false} {
		policies, spun := make([]Policy, busy), false
		for i := range 100 * busy {
			nextTrial.Store(0)
			if policies[i%busy].Spin(func() bool { return true }) {
				spun = true
			}
		}
		require.Equal(t, want, spun, "%d waiters", busy)
	}
}

// A spin would never end there.
func TestNothingSpinsInVirtualTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		nextTrial.Store(0)
		var p Policy
		for range 10 * maxSkipped {
			require.False(t, p.Spin(func() bool { return true }))
		}
	})
}

func TestNeverDoesNotPoll(t *testing.T) {
	p := Policy{Fixed: Never}
	for range 10 * maxSkipped {
		require.False(t, p.Spin(func() bool { return true }))
	}
}

func TestAFixedSpinLastsItsTimeAndLetsOthersRun(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	p := Policy{Fixed: time.Millisecond}
	began := now()
	require.False(t, p.Spin(func() bool { return false }))
	require.GreaterOrEqual(t, now()-began, p.Fixed)

	p.Fixed = time.Minute
	ran := make(chan struct{}, 1)
	go func() { ran <- struct{}{} }()
	require.True(t, p.Spin(func() bool { return len(ran) > 0 }))
}
