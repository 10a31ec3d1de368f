package rdmacore

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// TestEventsInAnyOrder gives each phase every three events, known or not.
func TestEventsInAnyOrder(t *testing.T) {
	const kinds = 17
	for _, iwarp := range []bool{false, true} {
		for p := idle; p <= open; p++ {
			for n := range eventKind(kinds * kinds * kinds) {
				h, sequence := newHandshake(iwarp), []eventKind{n % kinds, n / kinds % kinds, n / kinds / kinds}
				var outcomes []error
				h.notify(func(err error) { outcomes = append(outcomes, err) })
				h.expect(p)
				answers, removed := 0, false
				for _, kind := range sequence {
					over := len(outcomes) > 0
					h.handle(event{kind: kind, status: -int32(syscall.ETIMEDOUT)})
					removed = removed || kind == eventDeviceRemoval
					if len(h.answers) > 0 {
						<-h.answers
						if answers++; over {
							t.Fatalf("phase %d, events %v: an answer after the end", p, sequence)
						}
					}
				}
				if answers > 1 || len(outcomes) > 1 || removed && len(outcomes) == 0 || errors.Is(h.err, syscall.ETIMEDOUT) {
					t.Fatalf("phase %d, events %v: %d answers, outcomes %v", p, sequence, answers, outcomes)
				}
			}
		}
	}
}

// TestWatchdog cuts an idle connection off at each moment of the watchdog's cycle.
func TestWatchdog(t *testing.T) {
	const timeout = time.Second
	// givesUp returns when the watchdog gives up on a peer that answers probes
	// except from cut to mended, or zero.
	givesUp := func(cut, mended time.Duration) time.Duration {
		w := newWatchdog(qos.Timers{}.Derive(timeout), timeout)
		var s signs
		for now := w.period; now < 5*timeout; {
			probe, dead, next := w.look(time.Unix(1, 0).Add(now), s)
			if dead {
				return now
			}
			probing := s.probing || probe
			answered := probing && (now < cut || now+next >= mended)
			s, now = signs{heard: answered, probing: probing && !answered}, now+next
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
	w, start := newWatchdog(qos.Timers{Keepalive: -1}.Derive(time.Second), time.Second), time.Unix(1, 0)
	s := signs{due: true, bytes: promptBytes + 10*slowestRate}
	for _, elapsed := range []time.Duration{0, 10 * time.Second, 11 * time.Second} {
		probe, dead, _ := w.look(start.Add(elapsed), s)
		require.False(t, probe)
		require.Equal(t, elapsed > 10*time.Second, dead)
	}
}

func TestSendQueueKeepsOrder(t *testing.T) {
	var s sendQueue
	s.init(4)
	*s.slot(0) = sendSlot{id: 10, op: verbs.OpWrite}
	*s.slot(1) = sendSlot{id: 11, op: verbs.OpRead, wanted: true, overtaken: true}
	*s.slot(2) = sendSlot{id: 12, op: verbs.OpSend, wanted: true}
	s.posted.Store(3)
	require.Empty(t, s.complete(2, nil), "the Send has overtaken the Read")
	require.Equal(t, []verbs.Completion{{ID: 11, Op: verbs.OpRead}, {ID: 12, Op: verbs.OpSend}}, s.complete(1, nil))
	require.Empty(t, s.complete(2, nil), "a repeated completion")
}

func TestRouteCache(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var (
			cache   routeCache
			queries atomic.Int32
			failure error
		)
		key := routeKey{remote: netip.MustParseAddrPort("192.0.2.1:7471")}
		get := func(ctx context.Context) error {
			_, err := cache.get(ctx, key, func() (*provider.InfiniBandPath, error) {
				queries.Add(1)
				time.Sleep(time.Second)
				return &provider.InfiniBandPath{}, failure
			})
			return err
		}
		hasty, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		require.ErrorIs(t, get(hasty), context.DeadlineExceeded)
		var wg sync.WaitGroup
		for range 1000 {
			wg.Go(func() { assert.NoError(t, get(t.Context())) })
		}
		wg.Wait()
		require.NoError(t, get(t.Context()))
		require.EqualValues(t, 1, queries.Swap(0))

		for _, change := range []func(){
			func() { time.Sleep(routeMaxAge + 1) },
			func() { key.generation++ },
			func() { cache.forget(key.remote); failure = verbs.ErrUnreachable },
			func() { failure = nil },
		} {
			change()
			require.Equal(t, failure, get(t.Context()))
			require.EqualValues(t, 1, queries.Swap(0))
		}
	})
}
