package rdmacore

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/liveness"
	"github.com/rdmaconn/rdmaconn/qos"
)

var epoch = time.Unix(1, 0)

// TestWatchdog cuts an idle connection off at each moment of the watchdog's cycle.
func TestWatchdog(t *testing.T) {
	const timeout = time.Second
	// givesUp returns when the watchdog gives up on a peer that answers probes
	// except from cut to restored, or zero.
	givesUp := func(cut, restored time.Duration) time.Duration {
		w := newWatchdog(epoch, qos.Timers{}.Derive(timeout), timeout)
		var a activity
		for now := w.period; now < 5*timeout; {
			probe, next, err := w.check(epoch.Add(now), a)
			if err != nil {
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

// awaitCompletion runs a watchdog whose limit is 0.75 s, on a connection that waits for one
// completion. describe fills in the rest of each check's activity. It returns when the
// watchdog gives up, or zero if that takes over a minute.
func awaitCompletion(t *testing.T, describe func(*watchdog, time.Duration, *activity)) time.Duration {
	t.Helper()
	w := newWatchdog(epoch, qos.Timers{}.Derive(time.Second), time.Second)
	for now := time.Duration(0); now < time.Minute; {
		a := activity{completionDue: true, probing: true}
		describe(&w, now, &a)
		if !w.quiet {
			a.transport = transportState{}
		}
		_, next, err := w.check(epoch.Add(now), a)
		if err != nil {
			require.ErrorIs(t, err, verbs.ErrPeerLost)
			return now
		}
		now += next
	}
	return 0
}

func TestWatchdogAllowsForLargeRequests(t *testing.T) {
	took := awaitCompletion(t, func(_ *watchdog, _ time.Duration, a *activity) {
		a.unseenBytes = promptBytes + 10*slowestRate
	})
	require.InDelta(t, 10.5, took.Seconds(), 0.5)
}

func TestWatchdogFollowsTheTransport(t *testing.T) {
	const cut = 30 * time.Second
	// steps grows until the cut.
	steps := func(now time.Duration) uint64 { return uint64(min(now, cut) / (300 * time.Millisecond)) }
	for name, c := range map[string]struct {
		sending bool
		state   func(now time.Duration) transportState
		want    time.Duration
	}{
		"LongWrite": {true, func(now time.Duration) transportState {
			return transportState{isPSN: true, sent: (1<<24 - 100 + 64*steps(now)) % (1 << 24)}
		}, cut},
		"Retransmissions": {true, func(now time.Duration) transportState {
			return transportState{isPSN: true, sent: 500 - 128*(steps(now)%2)}
		}, 0},
		"PacketsBehindAProbe": {false, func(now time.Duration) transportState {
			return transportState{isPSN: true, sent: steps(now)}
		}, 0},
		"PeersLongWrite": {false, func(now time.Duration) transportState {
			return transportState{isPSN: true, received: steps(now)}
		}, cut},
		"FullSocketAheadOfAProbe": {false, func(now time.Duration) transportState {
			return transportState{sent: steps(now), written: 1 << 20}
		}, cut},
		"AcksOfAProxy": {false, func(now time.Duration) transportState {
			return transportState{sent: steps(now), written: steps(now)}
		}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			took := awaitCompletion(t, func(_ *watchdog, now time.Duration, a *activity) {
				a.sending, a.transport = c.sending, c.state(now)
				a.transport.known = true
			})
			require.InDelta(t, c.want.Seconds()+0.75, took.Seconds(), 0.25)
		})
	}
}

type silentMember struct{}

func (silentMember) LastHeard() time.Time { return time.Time{} }
func (silentMember) Wake()                {}

func TestWatchdogWaitsBehindOtherConnections(t *testing.T) {
	for othersEnd, want := range map[time.Duration]time.Duration{2 * time.Second: 2500 * time.Millisecond, time.Hour: 4300 * time.Millisecond} {
		var table liveness.Table[int]
		other := newWatchdog(epoch, qos.Timers{}.Derive(time.Second), time.Second)
		table.Join(0, &other.watch, silentMember{})
		starved := false
		took := awaitCompletion(t, func(w *watchdog, now time.Duration, _ *activity) {
			if !w.watch.Joined() {
				table.Join(0, &w.watch, silentMember{})
			}
			_, _, _ = other.check(epoch.Add(now), activity{peerAlive: now < othersEnd})
			starved = w.starved(epoch.Add(now))
		})
		require.InDelta(t, want.Seconds(), took.Seconds(), 0.25)
		require.True(t, starved)
	}
}
