package sa

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
	"github.com/rdmaconn/rdmaconn/provider"
)

var pathChanged = verbs.Change{Kind: verbs.PathChanged}

// settled is longer than all the settling waits.
const settled = 25 * time.Second

// check is Check, which must send nothing.
func check(t *testing.T, s *subnet, c *Client, p provider.Path) error {
	t.Helper()
	synctest.Wait()
	before := s.requests()
	err := c.Check(p)
	synctest.Wait()
	require.Equal(t, before, s.requests())
	return err
}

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
				time.Sleep(settled)
			}
			assert.Len(t, changes(), len(settling))
		}
	})
}

func TestPortsAreNamedOnlyIfAskedAbout(t *testing.T) {
	simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
		changes := watch(t, c)
		c.Introduce(base, to(far))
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
				time.Sleep(settled)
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

func TestChangedLIDMakesKeptPathsStale(t *testing.T) {
	simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
		kept := mustList(t, c, to(far))[0]
		s.set(func() { s.lmc = 1 })
		s.Trap(samad.Notice{Trap: samad.TrapPortUp, GID: hostGID(far)})
		time.Sleep(settled)
		err := check(t, s, c, kept)
		require.ErrorIs(t, err, verbs.ErrStalePath)
		require.ErrorContains(t, err, "no longer join")

		// A path that is newer than the listing is not held against it.
		s.set(func() { s.lmc = 2 })
		fresh, err := c.Route(t.Context(), base, to(far))
		require.NoError(t, err)
		require.NoError(t, check(t, s, c, fresh))
	})
}

func TestLostTrapDoesNotCondemnAPathForGood(t *testing.T) {
	for name, relent := range map[string]func(*testing.T, *Client){
		"time":      func(*testing.T, *Client) { time.Sleep(evidenceLifetime) },
		"a listing": func(t *testing.T, c *Client) { mustList(t, c, to(far)) },
		"a reset":   func(_ *testing.T, c *Client) { c.Reset() },
	} {
		simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
			kept, err := c.Route(t.Context(), base, to(far))
			require.NoError(t, err)
			s.Trap(samad.Notice{Trap: samad.TrapPortDown, GID: hostGID(far)})
			require.ErrorIs(t, check(t, s, c, kept), verbs.ErrStalePath)
			relent(t, c)
			require.NoError(t, check(t, s, c, kept), name)
		})
	}
}

func TestAnswerThatATrapOvertookIsNotCached(t *testing.T) {
	simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
		s.slow(10 * time.Millisecond)
		time.AfterFunc(time.Millisecond, func() {
			s.set(func() { s.down = nil })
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
		time.Sleep(10 * settled)
		assert.Equal(t, 100+2*maxRefreshes, s.Requests(samad.AttrPath))
	})
}

func TestSubscriptionsLastFromNewToClose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSubnet(1, 1, 0)
		s.up = silent
		c := s.connect(t)
		changes := watch(t, c)
		time.Sleep(time.Minute)
		s.set(func() { s.up = nil })
		time.Sleep(time.Minute)
		assert.Equal(t, []verbs.Change{pathChanged}, changes(), "traps may have been missed")
		for _, trap := range traps {
			assert.Len(t, s.Subscribers(trap), 1)
		}

		// The subnet manager restarts.
		s.Handle(firstHostLID, samad.Message{
			Method: samad.Set, Attribute: samad.AttrInformInfo, Data: samad.Encode(samad.InformInfo{Trap: samad.TrapPortUp}),
		}.Marshal())
		require.Empty(t, s.Subscribers(samad.TrapPortUp))
		time.Sleep(2 * renewal)
		assert.Len(t, s.Subscribers(samad.TrapPortUp), 1)

		require.NoError(t, c.Close())
		for _, trap := range traps {
			assert.Empty(t, s.Subscribers(trap))
		}
	})
}

type deafQueue struct{ *Queue }

func (deafQueue) Reports() error { return errors.New("another process has them") }

func TestWithoutReportsTheClientPollsAndSaysSo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSubnet(1, 2, 0)
		c := New(deafQueue{s.queue})
		changes := watch(t, c)
		assert.Contains(t, mustList(t, c, to(1))[0].Notes[0], "another process has them")
		time.Sleep(pollInterval * 5 / 4)
		assert.Equal(t, []verbs.Change{pathChanged}, changes())
		require.NoError(t, c.Close())
		assert.Zero(t, s.Requests(samad.AttrInformInfo), "the other process's subscriptions are left alone")
	})
}

func TestStoppedWatcherHearsNothing(t *testing.T) {
	simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
		c.Watch(func(verbs.Change) { t.Error("called after stop") })()
		s.Trap(samad.Notice{Trap: samad.TrapLinkState})
		time.Sleep(settled)
	})
}
