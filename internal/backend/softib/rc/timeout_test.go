package rc_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

func TestRetransmissionFollowsTheRoundTrip(t *testing.T) {
	for _, delay := range []time.Duration{50 * time.Microsecond, 5 * time.Millisecond, 40 * time.Millisecond} {
		l, cut, times := newLink(t, defaults()), false, []time.Duration(nil)
		l.delays = func(*end, *ib.Packet) []time.Duration {
			if cut {
				times = append(times, l.now)
				return nil
			}
			return []time.Duration{delay}
		}
		for range 30 {
			l.a.post(verbs.SendWR{Op: verbs.OpFlush})
			l.finish()
		}
		l.run(time.Second)
		cut = true
		l.a.post(verbs.SendWR{Op: verbs.OpFlush})
		l.run(defaults().ProgressTimeout - 1)
		first, last := times[1]-times[0], times[len(times)-1]-times[len(times)-2]
		require.Greater(t, first, 2*delay)
		require.Less(t, first, 3*delay+3*time.Millisecond)
		require.Equal(t, max(defaults().AckTimeout, first), last, "the backoff stops")
		require.NoError(t, l.a.Err())
		l.run(1)
		require.ErrorIs(t, l.a.Err(), verbs.ErrPeerLost)
	}
}

func TestLongerRoundTripIsLearnt(t *testing.T) {
	l := newLink(t, defaults())
	exchange := func() int64 {
		before := l.a.stats.Timeouts
		for range 10 {
			l.a.post(verbs.SendWR{Op: verbs.OpFlush})
			l.finish()
		}
		return l.a.stats.Timeouts - before
	}
	require.Zero(t, exchange())
	l.delays = func(*end, *ib.Packet) []time.Duration { return []time.Duration{20 * time.Millisecond} }
	require.NotZero(t, exchange())
	require.Zero(t, exchange())
}

func TestStallNamesTheMTU(t *testing.T) {
	o := defaults()
	o.MTU = 4096
	l := newLink(t, o)
	l.lose(func(_ *end, p *ib.Packet) bool { return len(p.Payload) > 1400 })
	l.a.post(send(randomBytes(5000)))
	l.run(o.ProgressTimeout)
	require.ErrorIs(t, l.a.Err(), verbs.ErrPeerLost)
	require.ErrorContains(t, l.a.Err(), "MTU of 4096")
}
