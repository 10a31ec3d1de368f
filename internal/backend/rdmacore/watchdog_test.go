package rdmacore

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/qos"
)

// TestWatchdog cuts an idle connection off at each moment of the watchdog's cycle.
func TestWatchdog(t *testing.T) {
	const timeout = time.Second
	// givesUp returns when the watchdog gives up on a peer that answers probes
	// except from cut to restored, or zero.
	givesUp := func(cut, restored time.Duration) time.Duration {
		w := newWatchdog(qos.Timers{}.Derive(timeout), timeout)
		var a activity
		for now := w.period; now < 5*timeout; {
			probe, dead, next := w.check(time.Unix(1, 0).Add(now), a)
			if dead {
				return now
			}
			probing := a.probing || probe
			answered := probing && (now < cut || now+next >= restored)
			a = activity{peerAlive: answered, probing: probing && !answered}
			now += next
		}
		return 0
	}
	for cut := timeout; cut < 2*timeout; cut += 7 * time.Millisecond {
		require.Greater(t, givesUp(cut, time.Hour), cut+timeout/2)
		require.LessOrEqual(t, givesUp(cut, time.Hour), cut+timeout)
		require.Zero(t, givesUp(cut, cut+timeout/4))
	}
}

func TestWatchdogAllowsForLargeRequests(t *testing.T) {
	w := newWatchdog(qos.Timers{Keepalive: -1}.Derive(time.Second), time.Second)
	start := time.Unix(1, 0)
	a := activity{completionDue: true, bytes: promptBytes + 10*slowestRate}
	for _, elapsed := range []time.Duration{0, 10 * time.Second, 11 * time.Second} {
		probe, dead, _ := w.check(start.Add(elapsed), a)
		require.False(t, probe)
		require.Equal(t, elapsed > 10*time.Second, dead)
	}
}
