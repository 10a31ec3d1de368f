//go:build lab && linux

package netinfo

import (
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestLabWatch(t *testing.T) {
	sh, inside := inNamespace(t)
	if !inside {
		return
	}
	var (
		mu           sync.Mutex
		seen         []verbs.Change
		blockWatcher sync.Mutex
	)
	stop, err := Watch(func(c verbs.Change) {
		blockWatcher.Lock()
		defer blockWatcher.Unlock()
		mu.Lock()
		defer mu.Unlock()
		seen = append(seen, c)
	})
	require.NoError(t, err)
	defer stop()
	expect := func(line string, want verbs.Change) (others []verbs.Change) {
		t.Helper()
		sh(line)
		require.Eventually(t, func() bool {
			mu.Lock()
			defer mu.Unlock()
			i := slices.Index(seen, want)
			if i >= 0 {
				others = seen[:i]
				seen = seen[i+1:]
			}
			return i >= 0
		}, lab.Patience, time.Millisecond, line)
		return others
	}
	peer := netip.MustParseAddr("10.1.0.2")
	via := func() string {
		path, err := Route(nil, to(peer.String()))
		require.NoError(t, err)
		return path.Interface
	}
	assert.Equal(t, "va", via())
	expect("ip route add 10.1.0.2 dev vb; ip addr add 10.7.0.1/24 dev vc",
		verbs.Change{Kind: verbs.AddressChanged, Interface: "vc", Addr: netip.MustParseAddr("10.7.0.1")})
	assert.Equal(t, "vb", via(), "the cached route is dropped")

	moved := verbs.Change{Kind: verbs.NeighbourChanged, Interface: "vb", Addr: peer}
	expect("ip neigh add 10.1.0.2 lladdr 2:0:0:0:0:1 dev vb; ip neigh change 10.1.0.2 lladdr 2:0:0:0:0:2 dev vb", moved)
	others := expect("ip neigh del 10.1.0.2 dev vb; ip link set vcfar down", verbs.Change{Kind: verbs.LinkChanged, Interface: "vc", Down: true})
	assert.False(t, slices.ContainsFunc(others, func(c verbs.Change) bool { return c.Addr == peer }), "a neighbour that is added or removed is not reported")
	moved.Down = true
	expect("ip ntable change name arp_cache dev vb retrans 20; echo >/dev/udp/10.1.0.2/9", moved)
	expect("ip link del vc", verbs.Change{Kind: verbs.DeviceChanged, Interface: "vc", Down: true})

	// Overflow the netlink socket while the watcher is blocked.
	blockWatcher.Lock()
	sh("for i in $(seq 0 9999); do echo route add 10.100.$((i/256)).$((i%256)) dev va; done | ip -batch -")
	blockWatcher.Unlock()
	expect("true", verbs.Change{Kind: verbs.DeviceChanged})
	expect("ip link set va down", verbs.Change{Kind: verbs.LinkChanged, Interface: "va", Down: true})
}
