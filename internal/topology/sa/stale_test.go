package sa

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
)

func TestChangedLIDMakesKeptPathsStale(t *testing.T) {
	simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
		kept := mustList(t, c, to(far))[0]
		s.set(func() { s.lmc = 1 })
		s.Trap(samad.Notice{Trap: samad.TrapPortUp, GID: hostGID(far)})
		time.Sleep(settleTime)
		err := check(t, s, c, kept)
		require.ErrorIs(t, err, verbs.ErrStalePath)
		require.ErrorContains(t, err, "no longer join")

		// An old listing does not make a newer path stale.
		s.set(func() { s.lmc = 2 })
		fresh, err := c.Route(t.Context(), base, to(far))
		require.NoError(t, err)
		require.NoError(t, check(t, s, c, fresh))
	})
}

func TestLostTrapDoesNotKeepAPathStale(t *testing.T) {
	for name, recovery := range map[string]func(*testing.T, *Client){
		"time":      func(*testing.T, *Client) { time.Sleep(evidenceLifetime) },
		"a listing": func(t *testing.T, c *Client) { mustList(t, c, to(far)) },
		"a reset":   func(_ *testing.T, c *Client) { c.Reset() },
	} {
		simulate(t, 0, func(t *testing.T, s *subnet, c *Client) {
			kept, err := c.Route(t.Context(), base, to(far))
			require.NoError(t, err)
			s.Trap(samad.Notice{Trap: samad.TrapPortDown, GID: hostGID(far)})
			require.ErrorIs(t, check(t, s, c, kept), verbs.ErrStalePath)
			recovery(t, c)
			require.NoError(t, check(t, s, c, kept), name)
		})
	}
}
