package softib_test

import (
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

const (
	timeout    = qos.DefaultFailureTimeout
	stallLimit = 6 * timeout
)

// blackHoleOne opens two connections, and loses what the first sends until the test
// says otherwise. That one has a request waiting, and the other is idle.
func blackHoleOne(t *testing.T) (n *network, stalled, other *conformance.End) {
	n = newNetwork(t)
	n.delay = time.Millisecond
	s, _, _ := n.setup()
	stalled, _ = conformance.Connect(t, s)
	other, _ = conformance.Connect(t, s)
	qpn := n.flush(stalled).DestQP
	n.lose(func(r record) bool { return r.DestQP == qpn })
	stalled.Post(verbs.SendWR{Op: verbs.OpFlush, Flags: verbs.Signaled})
	return n, stalled, other
}

func TestPeerThatAnswersAnotherConnectionIsNotDead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, stalled, _ := blackHoleOne(t)
		time.Sleep(stallLimit - timeout)
		require.True(t, stalled.QP.Delivery().Starved)
		require.Equal(t, stallLimit-timeout, stalled.QP.Delivery().SinceAck)
		n.lose(nil)
		stalled.Sent()
		require.False(t, stalled.QP.Delivery().Starved)
	})
}

func TestConnectionThatIsBlackHoledAloneEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, stalled, other := blackHoleOne(t)
		start := time.Now()
		time.Sleep(timeout)
		err := stalled.Failure()
		require.ErrorIs(t, err, verbs.ErrPeerLost)
		require.ErrorContains(t, err, "although the peer was heard from")
		require.LessOrEqual(t, time.Since(start), stallLimit)
		n.flush(other)
	})
}

func TestPeerThatDiesDuringAStallIsNoticedInTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, stalled, other := blackHoleOne(t)
		time.Sleep(2 * timeout)
		n.lose(func(record) bool { return true })
		cut := time.Now()
		require.ErrorIs(t, stalled.Failure(), verbs.ErrPeerLost)
		require.ErrorIs(t, other.Failure(), verbs.ErrPeerLost)
		require.LessOrEqual(t, time.Since(cut), other.QP.Info().DetectionTime)
	})
}

// Both processes stop, as when a virtual machine is paused, and what was in flight is lost.
func TestTimeThatWasNotRunIsNoSilence(t *testing.T) {
	for _, after := range []time.Duration{0, timeout / 4, timeout / 2} {
		synctest.Test(t, func(t *testing.T) {
			n := newNetwork(t)
			n.delay = 50 * time.Millisecond
			s, _, _ := n.setup()
			busy, _ := conformance.Connect(t, s)
			idle, _ := conformance.Connect(t, s)
			n.lose(func(record) bool { return true })
			busy.Post(verbs.SendWR{Op: verbs.OpFlush, Flags: verbs.Signaled})
			time.Sleep(after + time.Millisecond)
			n.stop(clientAddr, 3*timeout)
			n.stop(serverAddr, 3*timeout)
			time.Sleep(3 * timeout)
			n.lose(nil)
			busy.Sent()
			time.Sleep(timeout)
			idle.Do(verbs.SendWR{Op: verbs.OpFlush})
		})
	}
}

// Its other connections would otherwise keep this one waiting for the stall limit.
func TestConnectionThatThePeerHasDroppedEndsSoon(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNetwork(t)
		s, _, server := n.setup()
		l, err := server.Listen(netip.AddrPortFrom(serverAddr, 0), verbs.ListenConfig{}) // It keeps the port open.
		require.NoError(t, err)
		defer l.Close()
		cfg := conformance.Config()
		cfg.FailureTimeout = timeout / 10
		cfg.Timers.Keepalive = -1
		client, dropped := conformance.Pair(t, s, cfg)
		n.lose(func(record) bool { return true })
		require.NoError(t, dropped.Close())
		time.Sleep(2 * cfg.FailureTimeout)
		n.lose(nil)

		conformance.Connect(t, s)
		end := conformance.Drive(t, client)
		end.Post(verbs.SendWR{Op: verbs.OpFlush})
		require.ErrorIs(t, end.Failure(), verbs.ErrDisconnected)
	})
}
