package rc_test

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/rc"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

func TestOurStackKeepsWithinItsGrant(t *testing.T) {
	const grant = 48
	o := defaults()
	o.signals = rc.Latest
	l, data := newLink(t, o), randomBytes(1<<20)
	l.b.peer.Grant(grant*mtu, false)
	l.a.post(rdma(verbs.OpWrite, data, l.b.expose(make([]byte, len(data)))))
	most := 0
	for l.a.Busy() {
		most = max(most, l.packetsPerRTT())
	}
	require.Equal(t, grant, most)
}

// distantLink returns a link with a round trip of 20 ms, on which a has begun a long Write.
func distantLink(t *testing.T, signals rc.Signals, lost func(*ib.Packet) bool) *link {
	o := defaults()
	o.signals = signals
	l, data := newLink(t, o), make([]byte, 4<<20)
	l.a.path.BoundRoundTrip(0, 20*time.Millisecond)
	l.delays = func(from *end, p *ib.Packet) []time.Duration {
		if from == l.a && lost(p) {
			return nil
		}
		return []time.Duration{10 * time.Millisecond}
	}
	l.a.post(rdma(verbs.OpWrite, data, l.b.expose(data)))
	return l
}

func TestOnlyVersion2ExceedsItsCreditOnADistantPath(t *testing.T) {
	for _, signals := range []rc.Signals{rc.Version1, rc.Version2} {
		l := distantLink(t, signals, func(*ib.Packet) bool { return false })
		l.run(100 * time.Millisecond)
		l.a.sent = nil
		l.run(20*time.Millisecond - 1)
		require.Equal(t, signals == rc.Version2, len(l.a.sent)*mtu > rc.Quantum)
	}
}

func TestOverflowOfTheReceiverDoesNotEndSlowStart(t *testing.T) {
	run := func(signals rc.Signals, overflowed bool) (signaled bool, took time.Duration) {
		packets := 0
		l := distantLink(t, signals, func(*ib.Packet) bool {
			packets++
			return packets == 100
		})
		l.b.overflowed = overflowed
		l.finish()
		return slices.ContainsFunc(l.b.sent, func(p ib.Packet) bool { return p.Solicited }), l.now
	}
	signaled, afterOverflow := run(rc.Version2, true)
	require.True(t, signaled)
	signaled, afterCongestion := run(rc.Version2, false)
	require.False(t, signaled)
	require.Less(t, afterOverflow, afterCongestion/2)
	for _, signals := range []rc.Signals{rc.NoSignals, rc.Version1} {
		signaled, _ = run(signals, true)
		require.False(t, signaled)
	}
}

// A receiver that makes senders take turns is busy, and so seems further away than it is.
func TestSenderThatTakesTurnsSendsOneQuantum(t *testing.T) {
	const delay = 2 * time.Millisecond
	o := defaults()
	o.signals = rc.Latest
	l, data := newLink(t, o), make([]byte, 2<<20)
	l.delays = func(*end, *ib.Packet) []time.Duration { return []time.Duration{delay} }
	l.b.peer.Grant(rc.Quantum, true)
	l.a.post(rdma(verbs.OpWrite, data, l.b.expose(data)))
	l.run(20*delay - 1)
	l.a.sent = nil
	l.run(2)
	require.Len(t, l.a.sent, rc.Quantum/mtu)
	l.run(2*delay - 2)
	require.Len(t, l.a.sent, rc.Quantum/mtu)
}
