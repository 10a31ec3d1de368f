package softiwarp

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

// runFor runs q for d, with a Write every so often, and returns when it failed.
func runFor(q *qp, d, every time.Duration) (time.Duration, error) {
	start := time.Now()
	for step := q.options.Timeout() / 200; time.Since(start) < d; time.Sleep(step) {
		synctest.Wait()
		if _, err := q.Poll(nil); err != nil {
			return time.Since(start), err
		}
		if every > 0 && (time.Since(start)+step)%every < step {
			_ = q.PostSend([]verbs.SendWR{{Op: verbs.OpWrite}}) // Poll reports a failure
		}
	}
	return d, nil
}

// These run in virtual time against a model of TCP. The lab has the real one.
func TestOutages(t *testing.T) {
	for _, timeout := range []time.Duration{time.Second, 3 * time.Second, 10 * time.Second} {
		for _, every := range []time.Duration{0, timeout / 100, timeout / 3, timeout * 9 / 10} {
			t.Run(fmt.Sprintf("%v/WritingEvery%v", timeout, every), func(t *testing.T) {
				for phase := time.Duration(0); phase < timeout/2; phase += timeout / 50 {
					synctest.Test(t, func(t *testing.T) { testOutage(t, timeout, every, phase) })
				}
			})
		}
	}
}

func testOutage(t *testing.T, timeout, every, phase time.Duration) {
	q, s := openModel(t, verbs.Options{FailureTimeout: timeout}, negotiated{}, nil)
	for _, outage := range []time.Duration{0, timeout / 4} {
		s.cut(outage)
		_, err := runFor(q, 2*timeout+phase, every)
		require.NoError(t, err, "an outage of %v at phase %v", outage, phase)
	}
	if q.watchdog.tcpProbeInterval > 0 && every == 0 {
		require.Empty(t, s.writeTimes(time.Now()), "probing is TCP's job")
		require.False(t, q.watchdog.timer.Stop(), "an idle connection has a timer")
		return
	}
	s.cut(time.Hour)
	took, err := runFor(q, 2*timeout, every)
	require.ErrorIs(t, err, verbs.ErrPeerLost)
	require.LessOrEqual(t, took, timeout, "phase %v", phase)
	require.Greater(t, took, timeout/2)
}

func TestWithoutKeepalives(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, s := openModel(t, verbs.Options{FailureTimeout: time.Second, Timers: qos.Timers{Keepalive: -1}}, negotiated{}, nil)
		time.Sleep(time.Hour)
		require.Empty(t, s.writeTimes(time.Now()))

		s.cut(250 * ms)
		_, err := runFor(q, 3*time.Second, 100*ms)
		require.NoError(t, err, "the hour's silence counted against the peer")

		s.cut(time.Hour)
		took, err := runFor(q, 3*time.Second, 5*ms)
		require.ErrorIs(t, err, verbs.ErrPeerLost)
		require.LessOrEqual(t, took, time.Second)
	})
}

// Without TCP_INFO, only TCP's retransmission limit detects a dead peer, and that
// runs only while data is in flight.
func TestProbesWithoutTCPInfoLeaveNoLongGap(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		q, s := openModel(t, verbs.Options{}, negotiated{}, func(q *qp) {
			q.watchdog.timer.Stop()
			q.startWatchdog(newTimeouts(verbs.Options{FailureTimeout: 2 * time.Second}, false))
		})
		_, err := runFor(q, 10*time.Second, 1300*ms)
		require.NoError(t, err)
		var last time.Duration
		for _, at := range append(s.writeTimes(start), time.Since(start)) {
			require.LessOrEqual(t, at-last, 500*ms)
			last = at
		}
	})
}

// Idle connections to one peer leave the watching to one of them, and TCP must not end
// the others by itself.
func TestIdleConnectionsShareOneTimer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var qps []*qp
		var sockets []*modelSocket
		for range 100 {
			q, s := openModel(t, verbs.Options{}, negotiated{}, nil)
			qps, sockets = append(qps, q), append(sockets, s)
		}
		queries := func() (n int) {
			for _, s := range sockets {
				s.mu.Lock()
				n += s.queries
				s.mu.Unlock()
			}
			return n
		}
		time.Sleep(time.Second)
		before := queries()
		time.Sleep(time.Hour)
		require.Less(t, queries()-before, 3600/4)
		for _, s := range sockets {
			require.Greater(t, s.tcpLimit(), 5*qos.DefaultFailureTimeout)
			s.cut(time.Hour)
		}
		time.Sleep(qos.DefaultFailureTimeout)
		for _, q := range qps {
			require.ErrorIs(t, q.failure(), verbs.ErrPeerLost)
		}
	})
}

func TestLastIdleConnectionIsLeftToTCP(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		first, _ := openModel(t, verbs.Options{}, negotiated{}, nil)
		last, s := openModel(t, verbs.Options{}, negotiated{}, nil)
		time.Sleep(time.Minute)
		require.NoError(t, first.Close())
		time.Sleep(time.Minute)
		require.Less(t, s.tcpLimit(), qos.DefaultFailureTimeout)
		require.False(t, last.watchdog.timer.Stop())
	})
}

// The model's TCP tries at 26 s and then at 52 s, long after the other connection has closed.
func TestPeersKeepalivesBridgeALongBackoff(t *testing.T) {
	for _, peerProbes := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			other, _ := openModel(t, verbs.Options{}, negotiated{}, nil)
			q, s := openModel(t, verbs.Options{}, negotiated{}, nil)
			s.cut(30 * time.Second)
			require.NoError(t, q.PostSend([]verbs.SendWR{{Op: verbs.OpWrite}}))
			time.Sleep(30 * time.Second)
			require.True(t, q.Delivery().Starved)
			require.NoError(t, other.Close())
			for range 10 {
				if peerProbes {
					s.receiveKeepalive()
				}
				time.Sleep(4 * time.Second)
			}
			require.Equal(t, peerProbes, q.failure() == nil, q.failure())
		})
	}
}

func TestPacingIsNotThePeersSilence(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, s := openModel(t, verbs.Options{}, negotiated{}, nil)
		s.mu.Lock()
		s.pacing = true
		s.mu.Unlock()
		s.cut(time.Hour)
		require.NoError(t, q.PostSend([]verbs.SendWR{{Op: verbs.OpWrite}}))
		for range 8 {
			time.Sleep(4 * time.Second)
			s.receiveKeepalive()
		}
		require.NoError(t, q.failure())
		require.True(t, q.Delivery().Starved)
		time.Sleep(qos.DefaultFailureTimeout)
		require.ErrorIs(t, q.failure(), verbs.ErrPeerLost)
	})
}
