package sa

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
)

func TestLateAnswerCounts(t *testing.T) {
	simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
		s.delayAnswers(3 * time.Second)
		start := time.Now()
		_, err := c.Route(t.Context(), base, to(far))
		require.NoError(t, err)
		assert.Equal(t, 3*time.Second, time.Since(start))
	})
}

func TestRequestsAreBounded(t *testing.T) {
	simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
		s.set(func() { s.toSA = dropAll })
		ask := func(i int) (*entry, error) {
			return c.entryFor(newRequest(samad.Get, samad.PathDLID, samad.PathRecord{DLID: uint16(i)}))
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
		assert.Len(t, s.sendTimes(samad.AttrPath), maxInFlight*maxAttempts, "those that waited were never sent")
	})
}

func TestBackoff(t *testing.T) {
	busy := func(status samad.Status) func(*samad.Message) bool {
		return func(m *samad.Message) bool { m.Status = status; return true }
	}
	for why, fromSA := range map[string]func(*samad.Message) bool{
		"did not answer":   dropAll,
		"busy":             busy(samad.StatusBusy),
		"out of resources": busy(samad.StatusNoResources),
	} {
		simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
			s.set(func() { s.fromSA = fromSA })
			_, err := c.Route(t.Context(), base, to(far))
			require.ErrorIs(t, err, ErrUnavailable)
			require.ErrorContains(t, err, why)
			assert.True(t, verbs.Retryable(err))

			times := s.sendTimes(samad.AttrPath)
			exact := 0
			require.Len(t, times, maxAttempts)
			for i := range maxAttempts - 1 {
				gap := times[i+1].Sub(times[i])
				assert.InEpsilon(t, firstTimeout<<i, gap, 0.25)
				if gap == firstTimeout<<i {
					exact++
				}
			}
			assert.Less(t, exact, maxAttempts-1, "the waits have jitter")

			for range 6000 {
				_, _ = c.Route(t.Context(), base, to(far))
				time.Sleep(10 * time.Millisecond)
			}
			assert.Less(t, s.requests(), 100, "requests during a backoff are not sent")

			s.set(func() { s.fromSA = nil })
			time.Sleep(2 * maxBackoff)
			_, err = c.Route(t.Context(), base, to(far))
			require.NoError(t, err)
		})
	}
}

func TestBusyHoldsBackOtherRequests(t *testing.T) {
	simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
		var once sync.Once
		s.set(func() {
			s.fromSA = func(m *samad.Message) bool { once.Do(func() { m.Status = samad.StatusBusy }); return true }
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
