package sa

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
)

func TestThousandDialsMakeOneQuery(t *testing.T) {
	simulate(t, 2, func(t *testing.T, s *subnet, c *Client) {
		s.delayAnswers(time.Millisecond)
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
	for host, life := range map[int]time.Duration{far: cacheLifetime, 99: negativeLifetime} {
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
		s.delayAnswers(100 * time.Millisecond)
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		_, err := c.Route(ctx, base, to(far))
		require.ErrorIs(t, err, context.DeadlineExceeded)
		_, err = c.Route(t.Context(), base, to(far))
		require.NoError(t, err)
		assert.Equal(t, 1, s.requests())
	})
}

func TestCacheIsBounded(t *testing.T) {
	simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
		s.set(func() {
			s.toSA = func(m *samad.Message) bool {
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
