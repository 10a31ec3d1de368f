package softiwarp

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
	"github.com/rdmaconn/rdmaconn/qos"
)

const ms = time.Millisecond

func TestScheduleKeepsTheBound(t *testing.T) {
	for timeout := 100 * ms; timeout < 1000*time.Hour; timeout += timeout / 37 {
		for _, inspect := range []bool{true, false} {
			s := newSchedule(verbs.Options{FailureTimeout: timeout}, inspect)
			if inspect || timeout >= 1334*ms { // below that, whole seconds are too coarse
				require.LessOrEqual(t, s.limit, timeout, "%+v", s)
			}
			if s.interval == 0 {
				require.True(t, timeout < qos.DefaultFailureTimeout || s.keepalive > time.Hour, "idle connections cost CPU at %v", timeout)
				continue
			}
			// When TCP alone gives up on an idle peer, and when it last probes.
			end := s.keepalive + time.Duration(s.count)*s.interval
			last := end - s.interval
			if inspect {
				end, last = s.retransmit+s.interval, s.retransmit-s.interval
			} else {
				end += s.retransmit // after a write at the last moment
			}
			require.LessOrEqual(t, end, timeout, "%+v", s)
			require.Greater(t, last, s.keepalive+timeout/4, "%v: %+v", timeout, s)
			require.Zero(t, s.keepalive%time.Second)
		}
	}
}

func TestScheduleKeepsTheUsersKeepalive(t *testing.T) {
	for keepalive, limit := range map[time.Duration]time.Duration{
		150 * ms: 10 * time.Second, 2 * time.Second: 10 * time.Second, 30 * time.Second: 35 * time.Second,
	} {
		s := newSchedule(verbs.Options{Timers: qos.Timers{Keepalive: keepalive}}, true)
		require.Equal(t, keepalive, s.keepalive)
		require.Equal(t, limit, s.limit)
	}
}

// outlast runs q for d, with a Write every so often, and returns when it failed.
func outlast(q *qp, d, every time.Duration) (time.Duration, error) {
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
	q, s := openModel(t, verbs.Options{FailureTimeout: timeout}, terms{}, nil)
	for _, outage := range []time.Duration{0, timeout / 4} {
		s.cut(outage)
		_, err := outlast(q, 2*timeout+phase, every)
		require.NoError(t, err, "an outage of %v at phase %v", outage, phase)
	}
	if q.watch.interval > 0 && every == 0 {
		require.Empty(t, s.writeTimes(time.Now()), "probing is TCP's job")
		require.Nil(t, q.watch.timer)
		return
	}
	s.cut(time.Hour)
	took, err := outlast(q, 2*timeout, every)
	require.ErrorIs(t, err, verbs.ErrPeerLost)
	require.LessOrEqual(t, took, timeout, "phase %v", phase)
	require.Greater(t, took, timeout/2)
}

func TestWithoutKeepalives(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, s := openModel(t, verbs.Options{FailureTimeout: time.Second, Timers: qos.Timers{Keepalive: -1}}, terms{}, nil)
		time.Sleep(time.Hour)
		require.Empty(t, s.writeTimes(time.Now()))

		s.cut(250 * ms)
		_, err := outlast(q, 3*time.Second, 100*ms)
		require.NoError(t, err, "the hour's silence counted against the peer")

		s.cut(time.Hour)
		took, err := outlast(q, 3*time.Second, 5*ms)
		require.ErrorIs(t, err, verbs.ErrPeerLost)
		require.LessOrEqual(t, took, time.Second)
	})
}

// Where TCP cannot be inspected, its own limit runs only while data is in flight.
func TestBlindProbesLeaveNoLongGap(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		q, s := openModel(t, verbs.Options{}, terms{}, func(q *qp) {
			q.watch = watchdog{schedule: newSchedule(verbs.Options{FailureTimeout: 2 * time.Second}, false)}
			q.startWatchdog()
		})
		_, err := outlast(q, 10*time.Second, 1300*ms)
		require.NoError(t, err)
		var last time.Duration
		for _, at := range append(s.writeTimes(start), time.Since(start)) {
			require.LessOrEqual(t, at-last, 500*ms)
			last = at
		}
	})
}

func TestFlushWithoutReadsWaitsForTCP(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, s := openModel(t, verbs.Options{}, terms{}, nil)
		s.cut(time.Second)
		start := time.Now()
		require.NoError(t, q.PostSend([]verbs.SendWR{{Op: verbs.OpSend}, {ID: 7, Op: verbs.OpFlush, Flags: verbs.Signaled}}))
		cs := make([]verbs.Completion, 1)
		_, err := q.Wait(cs)
		require.NoError(t, err)
		require.Equal(t, verbs.Completion{ID: 7, Op: verbs.OpFlush}, cs[0])
		require.InDelta(t, 1428*ms, time.Since(start), float64(12*ms), "TCP's fourth try")
		require.Equal(t, len(send(1, nil)), len(s.output))
	})
}

func TestResponderHoldsItsOutput(t *testing.T) {
	for firstFrame, want := range map[time.Duration]time.Duration{30 * ms: 30 * ms, time.Second: gateTime} {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			q, s := openModel(t, verbs.Options{}, terms{}, (*qp).holdOutput)
			require.NoError(t, q.PostSend([]verbs.SendWR{{Op: verbs.OpSend}}))
			time.Sleep(firstFrame)
			s.feed(write(1, 0, nil))
			_, err := q.Poll(nil)
			require.NoError(t, err)
			require.Equal(t, want, s.writeTimes(start)[0])
		})
	}
}

func TestNudges(t *testing.T) {
	for _, c := range []struct {
		rtr   mpa.RTR
		heard time.Duration
		want  []time.Duration
	}{
		{mpa.SendRTR, time.Hour, []time.Duration{0}},
		{mpa.WriteRTR, 20 * ms, []time.Duration{0, 10 * ms, 50 * ms}},
		{mpa.WriteRTR, time.Hour, []time.Duration{0, 10 * ms, 50 * ms, 210 * ms, 850 * ms, 3410 * ms, 13650 * ms}},
	} {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			q, s := openModel(t, verbs.Options{}, terms{}, func(q *qp) { q.announce(mpa.Handshake{PeerToPeer: true, RTR: c.rtr}) })
			time.Sleep(c.heard)
			s.feed(write(1, 0, nil))
			_, err := q.Poll(nil)
			require.NoError(t, err)
			time.Sleep(time.Hour)
			require.Equal(t, c.want, s.writeTimes(start))
		})
	}
}

func TestFlushFailsWithTheTerminateThatAcknowledgesIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, s := openModel(t, verbs.Options{}, terms{}, nil)
		s.cut(time.Hour)
		require.NoError(t, q.PostSend([]verbs.SendWR{{Op: verbs.OpSend}, {Op: verbs.OpFlush, Flags: verbs.Signaled}}))
		s.mu.Lock()
		s.unacked = 0
		s.mu.Unlock()
		s.feed(terminate(0x1202))
		_, err := q.Poll(make([]verbs.Completion, 1))
		require.ErrorIs(t, err, verbs.ErrProtocol)
	})
}
