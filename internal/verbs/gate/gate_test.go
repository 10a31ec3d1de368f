package gate

import (
	"context"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

const timeout = 10 * time.Second

func toPort(port uint16) provider.Path {
	return provider.Path{Remote: netip.AddrPortFrom(netip.MustParseAddr("10.0.0.2"), port)}
}

// inVirtualTime runs test, and checks that it leaves no state behind.
func inVirtualTime(t *testing.T, test func(*testing.T)) {
	synctest.Test(t, test)
	assert.Empty(t, queues)
	assert.Empty(t, inProgress)
}

// A storm runs handshakes, each of which takes its turn.
type storm struct {
	running      sync.WaitGroup
	failed       atomic.Int32
	mu           sync.Mutex
	active, most int
}

// start begins n dials. answer waits for the peer, and returns the handshake's result.
func (s *storm) start(n int, path provider.Path, kind Kind, answer func(context.Context) error) {
	for range n {
		s.running.Go(func() {
			if s.dial(path, kind, answer) != nil {
				s.failed.Add(1)
			}
		})
	}
}

func (s *storm) dial(path provider.Path, kind Kind, answer func(context.Context) error) error {
	turn, deadline, err := Await(context.Background(), path, kind, timeout)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithDeadline(context.Background(), deadline)
	defer cancel()
	s.count(+1)
	err = answer(ctx)
	s.count(-1)
	turn.Leave(err)
	return err
}

func (s *storm) count(change int) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.active += change
	s.most = max(s.most, s.active)
	return s.active
}

// wait returns how long the dials that are left take.
func (s *storm) wait() time.Duration {
	start := time.Now()
	s.running.Wait()
	return time.Since(start)
}

// after answers each handshake after d, however many there are.
func after(d time.Duration) func(context.Context) error {
	return func(ctx context.Context) error {
		select {
		case <-time.After(d):
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// sharing models a processor that the handshakes share, each of which needs cost of it.
func (s *storm) sharing(cost time.Duration) func(context.Context) error {
	const steps = 5
	return func(ctx context.Context) error {
		for range steps {
			if err := after(cost / steps * time.Duration(s.count(0)))(ctx); err != nil {
				return err
			}
		}
		return nil
	}
}

func TestASlowPeerAnswersEveryDial(t *testing.T) {
	for _, cost := range []time.Duration{5 * time.Millisecond, 50 * time.Millisecond, 400 * time.Millisecond} {
		for _, ports := range []int{1, 8} {
			inVirtualTime(t, func(t *testing.T) {
				var s storm
				for port := range ports {
					s.start(200/ports, toPort(uint16(port)), Stream, s.sharing(cost))
				}
				took := s.wait()
				assert.Zero(t, s.failed.Load(), "%v each, %d ports, %d at once", cost, ports, s.most)
				assert.Less(t, took, 200*cost*5/4, "the peer was left idle")
			})
		}
	}
}

func TestADistantPeerIsNotThrottled(t *testing.T) {
	for handshake, rounds := range map[time.Duration]time.Duration{
		time.Millisecond: 3, 300 * time.Millisecond: 3, 600 * time.Millisecond: 4, 2 * time.Second: 6,
	} {
		inVirtualTime(t, func(t *testing.T) {
			var s storm
			s.start(1000, toPort(1), Stream, after(handshake))
			assert.LessOrEqual(t, s.wait(), rounds*handshake)
			assert.Zero(t, s.failed.Load())
		})
	}
}

// Handshakes that lose a message wait a second and try again. Those that arrive while the
// link's queue is full are lost, and so is a fixed share of the others.
func TestLossesAreFewAndThrottleLittle(t *testing.T) {
	const dials, roundTrip, cost = 1000, 40 * time.Millisecond, 2 * time.Millisecond
	for _, c := range []struct {
		queue     time.Duration
		loseEvery int
	}{{50 * time.Millisecond, dials}, {time.Second, 4}} {
		inVirtualTime(t, func(t *testing.T) {
			var s storm
			var sent, overflowed int
			var idleAt time.Time
			send := func() (delay time.Duration, lost bool) {
				s.mu.Lock()
				defer s.mu.Unlock()
				wait := max(time.Until(idleAt), 0)
				if wait > c.queue {
					overflowed++
					return time.Second, true
				}
				idleAt = time.Now().Add(wait + cost)
				sent++
				if sent%c.loseEvery == 0 {
					return time.Second, true
				}
				return wait + roundTrip, false
			}
			s.start(dials, toPort(1), Stream, func(ctx context.Context) error {
				for {
					delay, lost := send()
					if err := after(delay)(ctx); err != nil || !lost {
						return err
					}
				}
			})
			took := s.wait()
			t.Logf("%v, with %d lost to a full queue", took, overflowed)
			assert.Less(t, took, 15*time.Second, "a fixed limit of initialTurns would need 23 s for the second link")
			assert.Less(t, overflowed, dials/3)
			assert.Zero(t, s.failed.Load())
		})
	}
}

func TestWaitersForADeadPeerFailTogether(t *testing.T) {
	for _, kind := range []Kind{Stream, Endpoint} {
		inVirtualTime(t, func(t *testing.T) {
			var s storm
			s.start(1000, toPort(1), kind, after(time.Hour))
			assert.Equal(t, timeout, s.wait())
			assert.EqualValues(t, 1000, s.failed.Load())
		})
	}
}

func TestARefusalIsAnAnswer(t *testing.T) {
	inVirtualTime(t, func(t *testing.T) {
		var s storm
		s.start(1000, toPort(1), Stream, func(context.Context) error {
			time.Sleep(300 * time.Millisecond)
			return &verbs.RejectError{Reason: verbs.RejectNoListener}
		})
		assert.Less(t, s.wait(), time.Second)
	})
}

func TestASilentListenerDelaysNoOther(t *testing.T) {
	otherPath := toPort(1)
	otherPath.Local = netip.MustParseAddr("10.0.1.1")
	inVirtualTime(t, func(t *testing.T) {
		var stuck, others storm
		stuck.start(1000, toPort(1), Stream, after(time.Hour))
		synctest.Wait()
		others.start(50, toPort(2), Stream, after(time.Millisecond))
		others.start(50, toPort(1), Join, after(time.Millisecond))
		others.start(50, otherPath, Stream, after(time.Millisecond))
		assert.LessOrEqual(t, others.wait(), 3*time.Millisecond)
		assert.Zero(t, others.failed.Load())
		assert.Equal(t, initialTurns, stuck.count(0))
		stuck.wait()
	})
}

func TestAnApplicationMayHoldEndpointsUntilAllHaveArrived(t *testing.T) {
	inVirtualTime(t, func(t *testing.T) {
		const ranks = 256
		var s storm
		var arrived atomic.Int32
		all := make(chan struct{})
		s.start(ranks, toPort(1), Endpoint, func(ctx context.Context) error {
			if arrived.Add(1) == ranks {
				close(all)
			}
			select {
			case <-all:
				return nil
			case <-ctx.Done():
				return ctx.Err()
			}
		})
		s.wait()
		assert.Zero(t, s.failed.Load())
	})
}

func TestTurnsComeInOrderAndMayBeGivenUp(t *testing.T) {
	inVirtualTime(t, func(t *testing.T) {
		var held []*Turn
		for range initialTurns {
			turn, err := Enter(t.Context(), toPort(1), Stream, timeout, func() { t.Error("an early dial waited") })
			require.NoError(t, err)
			held = append(held, turn)
		}
		ctx, cancel := context.WithCancel(t.Context())
		order := make(chan int, 6)
		var waits atomic.Int32
		for i := range cap(order) {
			go func() {
				turn, err := Enter([]context.Context{t.Context(), ctx}[i%2], toPort(1), Stream, timeout, func() { waits.Add(1) })
				if err == nil {
					order <- i
					turn.Leave(verbs.ErrUnreachable)
				}
			}()
			synctest.Wait()
		}
		assert.EqualValues(t, cap(order), waits.Load())
		go func() {
			turn, _ := Reenter(t.Context(), toPort(1), Stream, timeout)
			order <- -1
			turn.Leave(verbs.ErrUnreachable)
		}()
		cancel()
		synctest.Wait()
		held[0].Leave(verbs.ErrUnreachable)
		synctest.Wait()
		require.Len(t, order, 4)
		assert.Equal(t, []int{-1, 0, 2, 4}, []int{<-order, <-order, <-order, <-order})

		assert.Zero(t, LastAnswer(toPort(1), Stream))
		held[1].Leave(nil)
		assert.Equal(t, time.Now(), LastAnswer(toPort(1), Stream))
		for _, turn := range held[2:] {
			turn.Leave(nil)
		}
	})
}

func BenchmarkLoneDial(b *testing.B) {
	path := toPort(1)
	b.ReportAllocs()
	for b.Loop() {
		turn, _ := Enter(b.Context(), path, Stream, timeout, nil)
		turn.Leave(nil)
	}
}
