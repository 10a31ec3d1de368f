package sa

import (
	"context"
	"errors"
	"net"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
)

func silent(*samad.Message) bool { return false }

// slow delays each answer.
func (s *subnet) slow(d time.Duration) {
	s.set(func() {
		s.down = func(m *samad.Message) bool {
			answer := *m
			time.AfterFunc(d, func() { s.deliver(answer) })
			return false
		}
	})
}

func (s *subnet) times(a samad.Attribute) (times []time.Time) {
	s.set(func() {
		for i, m := range s.sent {
			if m.Attribute == a {
				times = append(times, s.sentAt[i])
			}
		}
	})
	return times
}

func TestThousandDialsMakeOneQuery(t *testing.T) {
	simulate(t, 2, func(t *testing.T, s *subnet, c *Client) {
		s.slow(time.Millisecond)
		var wg sync.WaitGroup
		for range 1000 {
			wg.Go(func() {
				_, err := c.Route(t.Context(), base, to(far))
				assert.NoError(t, err)
			})
		}
		wg.Wait()
		assert.Equal(t, 1, s.requests())

		for range 100 {
			wg.Go(func() {
				paths, _ := c.Paths(t.Context(), base, to(far))
				assert.Len(t, paths, 16)
			})
		}
		wg.Wait()
		seen := map[string]bool{}
		for _, m := range s.sent {
			m.TID = 0
			seen[string(m.Marshal())] = true
		}
		assert.Len(t, seen, s.requests(), "no request is made twice")
	})
}

func TestAnswersExpire(t *testing.T) {
	for host, life := range map[int]time.Duration{far: lifetime, 99: briefLifetime} {
		simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
			for i, wait := range []time.Duration{0, life - 1, 1} {
				time.Sleep(wait)
				_, _ = c.Route(t.Context(), base, to(host))
				_, _ = c.Paths(t.Context(), base, to(host))
				assert.Equal(t, 2+i/2*2, s.Requests(samad.AttrPath))
			}
		})
	}
}

func TestCancelledCallerLeavesTheQueryToOthers(t *testing.T) {
	simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
		s.slow(100 * time.Millisecond)
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		_, err := c.Route(ctx, base, to(far))
		require.ErrorIs(t, err, context.DeadlineExceeded)
		_, err = c.Route(t.Context(), base, to(far))
		require.NoError(t, err)
		assert.Equal(t, 1, s.requests())
	})
}

func TestLateAnswerCounts(t *testing.T) {
	simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
		s.slow(3 * time.Second)
		start := time.Now()
		_, err := c.Route(t.Context(), base, to(far))
		require.NoError(t, err)
		assert.Equal(t, 3*time.Second, time.Since(start))
	})
}

func TestRequestsAreBounded(t *testing.T) {
	simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
		s.set(func() { s.up = silent })
		ask := func(i int) (*entry, error) {
			return c.entry(newRequest(samad.Get, samad.NodeLID, samad.NodeRecord{LID: uint16(i)}))
		}
		var last *entry
		for i := range maxPending {
			last, _ = ask(i)
		}
		synctest.Wait()
		assert.Equal(t, maxInFlight, s.requests())
		_, err := ask(maxPending)
		require.ErrorIs(t, err, ErrUnavailable)

		<-last.done
		require.ErrorIs(t, last.err, ErrUnavailable)
		assert.Len(t, s.times(samad.AttrNode), maxInFlight*attempts, "those that waited were never sent")
	})
}

func TestBackoff(t *testing.T) {
	busy := func(status samad.Status) func(*samad.Message) bool {
		return func(m *samad.Message) bool { m.Status = status; return true }
	}
	for why, down := range map[string]func(*samad.Message) bool{
		"did not answer":   silent,
		"busy":             busy(samad.StatusBusy),
		"out of resources": busy(samad.StatusNoResources),
	} {
		simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
			s.set(func() { s.down = down })
			_, err := c.Route(t.Context(), base, to(far))
			require.ErrorIs(t, err, ErrUnavailable)
			require.ErrorContains(t, err, why)
			assert.True(t, verbs.Retryable(err))

			times, exact := s.times(samad.AttrPath), 0
			require.Len(t, times, attempts)
			for i := range attempts - 1 {
				gap := times[i+1].Sub(times[i])
				assert.InEpsilon(t, firstWait<<i, gap, 0.25)
				if gap == firstWait<<i {
					exact++
				}
			}
			assert.Less(t, exact, attempts-1, "the waits have jitter")

			for range 6000 {
				_, _ = c.Route(t.Context(), base, to(far))
				time.Sleep(10 * time.Millisecond)
			}
			assert.Less(t, s.requests(), 100, "callers that insist do not reach the SA")

			s.set(func() { s.down = nil })
			time.Sleep(2 * maxRest)
			_, err = c.Route(t.Context(), base, to(far))
			require.NoError(t, err)
		})
	}
}

func TestBusyHoldsBackOtherRequests(t *testing.T) {
	simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
		var once sync.Once
		s.set(func() {
			s.down = func(m *samad.Message) bool { once.Do(func() { m.Status = samad.StatusBusy }); return true }
		})
		var wg sync.WaitGroup
		for host := range 2 {
			wg.Go(func() {
				_, err := c.Route(t.Context(), base, to(host))
				assert.NoError(t, err)
			})
			synctest.Wait()
		}
		assert.Equal(t, 1, s.requests())
		wg.Wait()
	})
}

func TestEndlessAnswerIsStopped(t *testing.T) {
	simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
		stopped := make(chan bool, 1)
		s.set(func() {
			s.up = func(m *samad.Message) bool {
				if m.RMPP.Type == samad.RMPPStop {
					stopped <- true
					return false
				}
				for n := m.RMPP.Segment + 1; n <= max(1, m.RMPP.Extent); n++ {
					s.deliver(samad.Message{
						Method: m.Method.Response(), TID: m.TID, Attribute: m.Attribute, Stride: 64, Data: make([]byte, samad.DataLen),
						RMPP: samad.RMPP{Type: samad.RMPPData, Flags: samad.Active, Segment: n},
					})
				}
				return false
			}
		})
		_, err := c.Paths(t.Context(), base, to(far))
		require.ErrorIs(t, err, errTooLong)
		<-stopped
	})
}

func TestCacheIsBounded(t *testing.T) {
	simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
		s.set(func() {
			s.up = func(m *samad.Message) bool {
				s.deliver(samad.Message{Method: m.Method.Response(), TID: m.TID, Attribute: m.Attribute, Data: make([]byte, 1<<20)})
				return false
			}
		})
		for lid := range uint16(40) {
			_, err := get(t.Context(), c, samad.NodeLID, samad.NodeRecord{LID: lid})
			require.NoError(t, err)
		}
		assert.Len(t, c.entries, maxCache>>20-1)
	})
}

func TestCloseEndsCallsAndDoesNotWaitForASilentSA(t *testing.T) {
	simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
		s.set(func() { s.up = silent })
		failed := make(chan error, 1)
		go func() { _, err := c.Paths(t.Context(), base, to(far)); failed <- err }()
		synctest.Wait()
		start := time.Now()
		require.NoError(t, c.Close())
		assert.Equal(t, closeWait, time.Since(start))
		require.ErrorIs(t, <-failed, net.ErrClosed)
		_, err := c.Route(t.Context(), base, to(far))
		require.ErrorIs(t, err, net.ErrClosed)
	})
}

type broken struct{ *Queue }

var errBroken = errors.New("device gone")

func (b broken) Receive() ([]byte, error) {
	mad, err := b.Queue.Receive()
	if err != nil {
		err = errBroken
	}
	return mad, err
}

func TestTransportFailureEndsTheClientAndIsAChange(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSubnet(1, 1, 0)
		c := New(broken{s.queue})
		defer c.Close()
		changes := watch(t, c)
		mustList(t, c, to(0))
		require.NoError(t, s.queue.Close())
		assert.Equal(t, []verbs.Change{pathChanged}, changes())
		_, err := c.Route(t.Context(), base, to(0))
		require.ErrorIs(t, err, errBroken)
	})
}
