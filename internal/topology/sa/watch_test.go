package sa

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
)

func TestHostLinkCutAndRestored(t *testing.T) {
	simulate(t, 1, func(t *testing.T, s *subnet, c *Client) {
		changes := watch(t, c)
		kept := mustList(t, c, to(far))[0]
		require.NoError(t, check(t, s, c, kept))

		for _, down := range []bool{true, false} {
			s.set(func() { s.cut[port{s.hostLID(far), 1}] = down })
			s.Trap(samad.Notice{Trap: map[bool]samad.Trap{true: samad.TrapPortDown, false: samad.TrapPortUp}[down], GID: hostGID(far)})
			assert.Equal(t, []verbs.Change{{Kind: verbs.NeighbourChanged, Addr: base.Remote.Addr(), Down: down}}, changes())
			assert.Equal(t, samad.Report.Response(), s.sent[s.requests()-1].Method)
			for range 2 {
				assert.Equal(t, down, errors.Is(check(t, s, c, kept), verbs.ErrStalePath))
				_, err := c.Paths(t.Context(), base, to(far))
				assert.Equal(t, down, errors.Is(err, verbs.ErrUnreachable))
				time.Sleep(settleTime)
			}
			assert.Len(t, changes(), len(settleSteps))
		}
	})
}

func TestPortsAreNamedOnlyIfAskedAbout(t *testing.T) {
	simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
		changes := watch(t, c)
		c.recordAddrs(base, to(far))
		s.Trap(samad.Notice{Trap: samad.TrapPortDown, GID: hostGID(2)})
		s.Trap(samad.Notice{Trap: samad.TrapPortDown, GID: hostGID(0)})
		assert.Equal(t, []verbs.Change{{Kind: verbs.LinkChanged, Interface: "ib0", Addr: base.Local, Down: true}}, changes())
	})
}

func TestRerouteLongAfterItsTrap(t *testing.T) {
	for _, sweep := range []time.Duration{0, 300 * time.Millisecond, 10 * time.Second} {
		simulate(t, 1, func(t *testing.T, s *subnet, c *Client) {
			changes := watch(t, c)
			kept := mustList(t, c, to(far))
			for _, cut := range []bool{true, false} {
				s.Trap(samad.Notice{Trap: samad.TrapLinkState, LID: leafLID(0)})
				time.Sleep(sweep)
				mustList(t, c, to(far)) // caches what is about to be wrong
				changes()
				s.set(func() { s.cut[port{leafLID(0), 2}] = cut })
				time.Sleep(settleTime)
				assert.Contains(t, changes(), pathChanged)

				for i, p := range kept {
					// Only the first path keeps to spine 0 both ways.
					assert.Equal(t, cut && i > 0, errors.Is(check(t, s, c, p), verbs.ErrStalePath), "path %d", i)
				}
				assert.Equal(t, cut, mustList(t, c, to(far))[1].InfiniBand.Forward[1].Name == "spine0")
			}
		})
	}
}

func TestAnswerThatATrapOvertookIsNotCached(t *testing.T) {
	simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
		s.delayAnswers(10 * time.Millisecond)
		time.AfterFunc(time.Millisecond, func() {
			s.set(func() { s.fromSA = nil })
			s.Trap(samad.Notice{Trap: samad.TrapPortDown, GID: hostGID(far)})
		})
		old, err := c.Route(t.Context(), base, to(far))
		require.NoError(t, err)
		require.ErrorIs(t, c.Check(old), verbs.ErrStalePath)
		_, _ = c.Route(t.Context(), base, to(far))
		assert.Equal(t, 2, s.Requests(samad.AttrPath))
	})
}

func TestTrapsElsewhereCostNoQueriesAndStormsAreCoalesced(t *testing.T) {
	simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
		changes := watch(t, c)
		mustList(t, c, to(far))
		for range 3000 {
			s.Trap(samad.Notice{Trap: samad.TrapLinkState, LID: leafLID(1)})
			time.Sleep(10 * time.Millisecond)
		}
		assert.InDelta(t, 32, len(changes()), 10, "about one a second")
		assert.Equal(t, 1, s.Requests(samad.AttrPath))
	})
}

func TestRefreshIsBounded(t *testing.T) {
	simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
		q := to(far)
		for q.QoSClass = range 100 {
			mustList(t, c, q)
		}
		s.Trap(samad.Notice{Trap: samad.TrapRepath})
		time.Sleep(10 * settleTime)
		assert.Equal(t, 100+2*maxRefreshes, s.Requests(samad.AttrPath))
	})
}

func TestStoppedWatcherHearsNothing(t *testing.T) {
	simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
		c.Watch(func(verbs.Change) { t.Error("called after stop") })()
		s.Trap(samad.Notice{Trap: samad.TrapLinkState})
		time.Sleep(settleTime)
	})
}
