package dial_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const ms = time.Millisecond

func TestRaceStartsAttemptsAFallbackDelayApart(t *testing.T) {
	for delay, want := range map[time.Duration][]time.Duration{
		0:           {0, 250 * ms, 500 * ms},
		time.Second: {0, time.Second, 2 * time.Second},
	} {
		synctest.Test(t, func(t *testing.T) {
			d := newFakeDial(hangs, hangs, connects, connects)
			d.FallbackDelay = delay
			start := time.Now()
			r := d.race(t.Context())
			require.Equal(t, 2, r.winner)
			assert.Equal(t, want, d.startTimes(start))

			require.Len(t, r.Others, 3)
			assert.EqualError(t, r.Others[0].Err, "another attempt connected first")
			assert.EqualError(t, r.Others[1].Err, "another attempt connected first")
			assert.EqualError(t, r.Others[2].Err, "not tried")
			synctest.Wait()
			assert.Empty(t, d.trace.failed, "losing the race is not a failure")
		})
	}
}

func TestAFailureStartsTheNextAttemptAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDial(after(10*ms, fails(errNoListener)), hangs, connects)
		start := time.Now()
		r := d.race(t.Context())
		require.Equal(t, 2, r.winner)
		assert.Equal(t, []time.Duration{0, 10 * ms, 260 * ms}, d.startTimes(start))
		assert.Equal(t, []dial.Attempt{{Provider: d.fakes[0], Addr: peer, Err: errNoListener}}, d.trace.failed)
	})
}

func TestASlowAttemptCanStillWin(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newFakeDial(after(time.Second, connects), hangs, fails(errNoListener)).race(t.Context())
		assert.Equal(t, 0, r.winner)
		assert.Equal(t, time.Second, r.took)
	})
}

func TestShortTimeoutLeavesTimeForTheLastCandidate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDial(hangs, hangs, hangs, hangs, after(50*ms, connects))
		d.Options.FailureTimeout = 100 * ms
		start := time.Now()
		require.Equal(t, 4, d.race(t.Context()).winner)
		assert.Equal(t, []time.Duration{0, 10 * ms, 20 * ms, 30 * ms, 40 * ms}, d.startTimes(start))
	})
}

func TestAConnectionThatComesTooLateIsDiscarded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDial(after(time.Second, connects), after(time.Second, fails(errNoListener)), connects)
		discarded := make(chan *fakeProvider, len(d.fakes))
		start := time.Now()
		winner, _, err := dial.Race(t.Context(), d.Config, openFake, func(p *fakeProvider) { discarded <- p })
		require.NoError(t, err)
		assert.Same(t, d.fakes[2], winner)
		assert.Equal(t, 500*ms, time.Since(start), "the dial waited for the losers")

		time.Sleep(time.Minute)
		require.Len(t, discarded, 1)
		assert.Same(t, d.fakes[0], <-discarded)
	})
}

func TestRaceEndsAtTheFailureTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDial(hangs, hangs, connects)
		d.Options.FailureTimeout = 3 * time.Second
		d.FallbackDelay = 2 * time.Second
		r := d.race(t.Context())
		assert.Equal(t, 3*time.Second, r.took)
		assert.EqualError(t, r.err, "peer unreachable: no answer within 3s (see FailureTimeout) [roce/simulated: resolve route]")
		assert.Empty(t, d.fakes[2].tried())
	})
}

func TestRaceEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDial(hangs, hangs, connects)
		ctx, cancel := context.WithTimeout(t.Context(), 300*ms)
		defer cancel()
		r := d.race(ctx)
		assert.Equal(t, 300*ms, r.took)
		assert.ErrorIs(t, r.err, context.DeadlineExceeded)
		assert.NotErrorIs(t, r.err, verbs.ErrUnreachable)
		assert.Empty(t, d.fakes[2].tried())
	})
}

func TestInTurnGivesEachCandidateHalfOfTheTimeLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDial(hangs, hangs, hangs)
		d.Options.FailureTimeout = 8 * time.Second
		start := time.Now()
		r := d.inTurn(t.Context())
		assert.Equal(t, []time.Duration{0, 4 * time.Second, 6 * time.Second}, d.startTimes(start))
		assert.Equal(t, 8*time.Second, r.took)
		assert.Regexp(t, "within 4s.*within 2s.*within 8s", r.err.Error())
	})
}

func TestInTurnStopsOnlyAtARejectionOrTheEndOfItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newFakeDial(fails(verbs.ErrNoDevice), fails(errNoListener), fails(verbs.ErrNoQueuePairs), connects)
		assert.Equal(t, 3, d.inTurn(t.Context()).winner)

		d = newFakeDial(fails(errRejected), connects)
		assert.ErrorIs(t, d.inTurn(t.Context()).err, verbs.ErrRejected)
		assert.Empty(t, d.fakes[1].tried())

		d = newFakeDial(hangs, connects)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		assert.ErrorIs(t, d.inTurn(ctx).err, context.DeadlineExceeded)
		assert.Empty(t, d.fakes[1].tried())
	})
}
