package rc_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

func TestProbeMTU(t *testing.T) {
	for _, narrow := range []bool{false, true} {
		l := newLink(t, defaults())
		// The peer is so slow that each probe is sent, and answered, several times.
		l.delays = func(_ *end, p *ib.Packet) []time.Duration {
			if narrow && len(p.Payload) == mtu {
				return nil
			}
			return []time.Duration{100 * time.Millisecond}
		}
		l.b.receive(mtu)
		for range 4 {
			l.a.ProbeMTU(l.now, mtu)
			ended, answered := false, false
			for !ended {
				l.run(oneWay)
				ended, answered = l.a.MTUProbeResult()
			}
			require.NoError(t, l.a.Err())
			require.Equal(t, !narrow, answered)
			require.Equal(t, !narrow, l.a.LargestPayload() == mtu)
		}
		require.NotZero(t, l.a.stats.Timeouts)
		require.Empty(t, l.a.done)
		require.Empty(t, l.b.done)
	}
}
