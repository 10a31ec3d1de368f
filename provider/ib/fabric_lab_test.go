//go:build lab && linux

package ib_test

import (
	"context"
	"iter"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab/ibfabric"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/ib"
	"github.com/rdmaconn/rdmaconn/qos"
)

// The addresses of h2's ports, each reached from h1's port of the same number.
var first, second = netip.MustParseAddr("10.0.0.2"), netip.MustParseAddr("10.0.1.2")

const h2 = "10.0.0.2:7471"

func onH1(t *testing.T, test func(*testing.T, *pathsel.Config)) {
	ibfabric.Run(t, "h1", func(t *testing.T) {
		p := ib.OnIbsim(t, map[netip.Addr][2]netip.Addr{
			first:  {ibfabric.GID(t, "h1", 1), ibfabric.GID(t, "h2", 1)},
			second: {ibfabric.GID(t, "h1", 2), ibfabric.GID(t, "h2", 2)},
		})
		// With this Interval, only a trap makes Watch look again.
		test(t, &pathsel.Config{Providers: []provider.Provider{p}, Probe: pathsel.ProbeNothing, Interval: time.Hour})
	})
}

func enumerate(t *testing.T, c *pathsel.Config) []provider.Path {
	t.Helper()
	paths, err := c.Enumerate(t.Context(), "ib", h2)
	require.NoError(t, err)
	require.Len(t, paths, 16*(1+len(c.Addrs)))
	return paths
}

// switches returns the names of p's switches, in either direction, that begin with prefix.
func switches(p provider.Path, prefix string) (names []string) {
	for _, hop := range slices.Concat(p.InfiniBand.Forward, p.InfiniBand.Return) {
		if strings.HasPrefix(hop.Name, prefix) {
			names = append(names, hop.Name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func TestLabSelect(t *testing.T) {
	onH1(t, func(t *testing.T, c *pathsel.Config) {
		all := enumerate(t, c)
		both := *c
		both.Addrs = []netip.Addr{second}
		ofBoth := enumerate(t, &both)

		t.Run("MinBandwidth avoids the narrow link both ways", func(t *testing.T) {
			need := qos.Requirements{MinBandwidth: 50 * qos.Gbps}
			backwards := slices.Clone(all)
			slices.Reverse(backwards)
			chosen, err := pathsel.Select(backwards, need)
			require.NoError(t, err)
			require.Len(t, chosen, 1)
			fit := pathsel.Rank(all, need)
			assert.Len(t, fit, 4, "of the 8 whose PathRecord says 100 Gb/s")
			for _, p := range append(fit, chosen...) {
				assert.Equal(t, []string{"spine1"}, switches(p, "spine"))
			}
		})

		t.Run("a disjoint pair shares no spine either way", func(t *testing.T) {
			pair, err := pathsel.Select(all, qos.Requirements{Prefer: qos.Preferences{Survive: qos.Switch}})
			require.NoError(t, err)
			require.Len(t, pair, 2)
			assert.ElementsMatch(t, []string{"spine1", "spine2"}, append(switches(pair[0], "spine"), switches(pair[1], "spine")...))
		})

		t.Run("one pair of ports cannot survive a switch", func(t *testing.T) {
			_, err := pathsel.Select(all, qos.Requirements{Survive: qos.Switch})
			var noPath *pathsel.NoPathError
			require.ErrorAs(t, err, &noPath)
			headline, _, _ := strings.Cut(err.Error(), "\n")
			t.Log(headline)
			assert.Contains(t, headline, "leaf1")
			assert.Contains(t, headline, "leaf3")
			assert.Len(t, noPath.Shared, 2)
		})

		t.Run("two pairs can, but not their adapter", func(t *testing.T) {
			pair, err := pathsel.Select(ofBoth, qos.Requirements{Survive: qos.Switch.And(qos.Port)})
			require.NoError(t, err)
			require.Len(t, pair, 2)
			assert.ElementsMatch(t, []string{"leaf1", "leaf2", "leaf3", "leaf4", "spine1", "spine2"},
				append(switches(pair[0], ""), switches(pair[1], "")...))
			_, err = pathsel.Select(ofBoth, qos.Requirements{Survive: qos.Device})
			require.ErrorAs(t, err, new(*pathsel.NoPathError))
		})

		t.Run("a shared link counts once", func(t *testing.T) {
			narrow := slices.DeleteFunc(slices.Clone(ofBoth), func(p provider.Path) bool {
				return p.Remote.Addr() == first && slices.Contains(switches(p, "spine"), "spine1")
			})
			set, err := pathsel.Select(narrow, qos.Requirements{MinBandwidth: 125 * qos.Gbps})
			require.NoError(t, err)
			c, err := pathsel.CapacityOf(set, "")
			require.NoError(t, err)
			assert.Equal(t, qos.Figure[qos.Rate]{Value: 125 * qos.Gbps, Source: qos.Reported}, c.Bandwidth)
			assert.False(t, c.SharingUnseen)

			_, err = pathsel.Select(narrow, qos.Requirements{MinBandwidth: 126 * qos.Gbps})
			require.Error(t, err)
			assert.Regexp(t, `at most 125Gbps, .*cable "leaf3 \(\w+\):2 - spine2 \(\w+\):3" at 25Gbps`, err.Error())
			_, err = pathsel.Select(all, qos.Requirements{MinBandwidth: 101 * qos.Gbps})
			require.ErrorContains(t, err, "at most 100Gbps, limited by ")
		})

		t.Run("a cable has one name from either direction", func(t *testing.T) {
			cables := make(map[string]bool)
			for _, p := range ofBoth {
				for _, c := range p.Components {
					if c.Kind == qos.Cable {
						cables[c.Name] = true
					}
				}
			}
			assert.Len(t, cables, 4+4*2, "one for each host's port, and from each leaf to each spine")
			_, err := pathsel.Select(ofBoth, qos.Requirements{Survive: qos.Cable, MinBandwidth: 100 * qos.Gbps})
			require.NoError(t, err)
			_, err = pathsel.Select(all, qos.Requirements{Survive: qos.Cable})
			require.ErrorContains(t, err, "every acceptable path depends on cable")
		})

		t.Run("each class gets its service level", func(t *testing.T) {
			for level, class := range []qos.Class{qos.DefaultClass, qos.LowLatency, qos.Bulk, qos.Background} {
				c.Class = class
				for _, p := range enumerate(t, c) {
					assert.EqualValues(t, level, p.InfiniBand.ServiceLevel)
				}
			}
		})
	})
}

func TestLabWatch(t *testing.T) {
	onH1(t, func(t *testing.T, c *pathsel.Config) {
		ctx, cancel := context.WithTimeout(t.Context(), 90*time.Second)
		defer cancel()
		next, stop := iter.Pull(c.Watch(ctx, "ib", h2))
		defer stop()
		// await returns the first update with the given number of paths, of which wide have 100 Gb/s.
		await := func(paths, wide int) pathsel.Update {
			t.Helper()
			for {
				u, ok := next()
				require.True(t, ok, "no update had %d paths, %d of them wide", paths, wide)
				noted := slices.ContainsFunc(u.Paths, func(p provider.Path) bool { return len(p.Notes) > 0 })
				if len(u.Paths) == paths && !noted && len(pathsel.Rank(u.Paths, qos.Requirements{MinBandwidth: 100 * qos.Gbps})) == wide {
					return u
				}
			}
		}
		kept := pathsel.Rank(await(16, 4).Added, qos.Requirements{})[0]

		ibfabric.Cut(t, "leaf3", 1)
		u := await(16, 0)
		assert.NotEmpty(t, slices.Concat(u.Changed, u.Added))
		require.ErrorIs(t, ib.Check(ctx, kept), verbs.ErrStalePath)
		ibfabric.Restore(t, "leaf3", 1)
		await(16, 4)
		require.NoError(t, ib.Check(ctx, kept))

		ibfabric.Cut(t, "h2", 1)
		u = await(0, 0)
		assert.NotEmpty(t, u.Removed)
		require.ErrorIs(t, u.Err, verbs.ErrUnreachable)
		require.ErrorIs(t, ib.Check(ctx, kept), verbs.ErrStalePath)
		ibfabric.Restore(t, "h2", 1)
		await(16, 4)
	})
}
