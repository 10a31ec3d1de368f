package sa

import (
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
)

// withhold makes the SA drop queries for some kinds of record, as a hardened one does.
func (s *subnet) withhold(kinds ...samad.Attribute) {
	s.set(func() {
		s.toSA = func(m *samad.Message) bool { return !slices.Contains(kinds, m.Attribute) }
	})
}

func TestPathsAreListedWhileTheTopologyIsWithheld(t *testing.T) {
	simulate(t, 1, func(t *testing.T, s *subnet, c *Client) {
		s.withhold(samad.AttrNode, samad.AttrLink, samad.AttrPortInfo, samad.AttrLFT)
		defer c.Watch(func(change verbs.Change) { t.Errorf("silence was taken for a change: %v", change) })()
		for i := range 300 {
			start := time.Now()
			q := to(far)
			q.ServiceID = uint64(i) // so that each listing asks for its paths
			paths := mustList(t, c, q)
			require.LessOrEqual(t, time.Since(start), topologyWait, "listing %d", i)
			require.Len(t, paths, 4)
			require.Len(t, paths[3].Notes, 1)
			require.Contains(t, paths[3].Notes[0], "does not answer NodeRecord queries")
			time.Sleep(300 * time.Millisecond)
		}
		assert.Less(t, len(s.sendTimes(samad.AttrNode)), 40)

		s.withhold()
		time.Sleep(2 * maxBackoff)
		assert.Len(t, mustList(t, c, to(far))[0].InfiniBand.Forward, 3)
	})
}

func TestWithheldRecordsLeaveRoomForPaths(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSubnet(3, 8, 0)
		c := s.connect(t)
		s.withhold(samad.AttrLink)
		var wg sync.WaitGroup
		for host := 1; host < 23; host++ {
			wg.Go(func() { _, _ = c.Paths(t.Context(), base, to(host)) })
		}
		synctest.Wait()
		start := time.Now()
		_, err := c.Route(t.Context(), base, to(23))
		require.NoError(t, err)
		assert.Zero(t, time.Since(start))
		wg.Wait()
		assert.LessOrEqual(t, time.Since(start), topologyWait)
	})
}

func TestQueuedTopologyQueriesAreNotTakenForWithheld(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSubnet(3, 20, 0)
		c := s.connect(t)
		s.delayAnswers(300 * time.Millisecond)
		var wg sync.WaitGroup
		for host := 1; host < 60; host++ {
			wg.Go(func() {
				paths, err := c.Paths(t.Context(), base, to(host))
				if assert.NoError(t, err) {
					assert.Empty(t, paths[0].Notes)
				}
			})
		}
		wg.Wait()
	})
}
