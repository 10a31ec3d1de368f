package netinfo

import (
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestBeneath(t *testing.T) {
	ls := links{
		{index: 1, name: "lo", loopback: true},
		{index: 2, name: "eth0", kind: "device", master: 5, up: true},
		{index: 3, name: "eth1", kind: "device", master: 5, up: true},
		{index: 4, name: "eth2", kind: "device", master: 5},
		{index: 5, name: "bond0", kind: "bond", up: true},
		{index: 6, name: "bond0.7", kind: "vlan", vlan: 7, parent: 5, master: 7, up: true},
		{index: 7, name: "br0", kind: "bridge"},
		{index: 8, name: "veth0", kind: "veth", parent: 2, master: 7, up: true},
		{index: 9, name: "mac0", kind: "macvlan", parent: 3},
		{index: 10, name: "wg0", kind: "wireguard"},
		{index: 11, name: "bond1", kind: "bond"},
		{index: 12, name: "loop", kind: "vlan", parent: 13},
		{index: 13, name: "pool", kind: "vlan", parent: 12},
	}
	for _, l := range ls {
		l.parentNamespace = -1
	}
	ls = append(ls, &link{index: 14, name: "net1", kind: "macvlan", parent: 3})
	cards := map[string]hardware{
		"eth0": {adapter: "a", rate: 100 * qos.Gbps}, "eth1": {adapter: "a", rate: 25 * qos.Gbps}, "eth2": {adapter: "b", rate: qos.Gbps},
	}
	bond := base{ports: []string{"eth0", "eth1", "eth2"}, adapters: []string{"a", "b"}, rate: 25 * qos.Gbps}
	tagged := bond
	tagged.vlan = 7
	for name, want := range map[string]base{
		"bond0": bond, "bond0.7": tagged, "br0": tagged,
		"mac0":  {ports: []string{"eth1"}, adapters: []string{"a"}, rate: 25 * qos.Gbps},
		"veth0": {ports: []string{"veth0"}},
		"net1":  {ports: []string{"link 3 of namespace 0"}},
		"lo":    {hidden: true}, "wg0": {hidden: true}, "bond1": {hidden: true}, "loop": {hidden: true},
	} {
		got := ls.beneath(ls.find(func(l *link) bool { return l.name == name }), func(l *link) hardware { return cards[l.name] })
		got.notes = nil
		assert.Equal(t, want, got, name)
		assert.Len(t, got.components(), len(want.ports)+len(want.adapters), name)
	}
}

func TestCache(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var c cache[int, int32]
		var asked atomic.Int32
		ask := func() (int32, error) {
			n := asked.Add(1)
			time.Sleep(time.Millisecond)
			return n, nil
		}
		get := func() int32 {
			n, err := c.get(0, ask)
			assert.NoError(t, err)
			return n
		}
		var wg sync.WaitGroup
		for range 1000 {
			wg.Go(func() { get() })
		}
		wg.Wait()
		assert.EqualValues(t, 1, get(), "callers share one answer")

		time.Sleep(unwatchedLife)
		wg.Go(func() { assert.EqualValues(t, 2, get(), "it expires") })
		synctest.Wait()
		c.drop()
		assert.EqualValues(t, 3, get(), "an answer on its way is not used after a change")
		wg.Wait()
		assert.EqualValues(t, 3, get())

		_, err := c.get(1, func() (int32, error) { return 0, errors.ErrUnsupported })
		require.ErrorIs(t, err, errors.ErrUnsupported)
		for key := range 2 * maxCached {
			_, err = c.get(key, func() (int32, error) { return 0, nil })
			require.NoError(t, err)
		}
		assert.LessOrEqual(t, len(c.entries), maxCached)
	})
}

func TestPortableAgreesWithTheSystem(t *testing.T) {
	loopback := netip.MustParseAddr("127.0.0.1")
	ls, err := portableLinks()
	require.NoError(t, err)
	r, err := portableLookUp(netip.Addr{}, loopback, nil)
	require.NoError(t, err)
	assert.True(t, r.own)
	assert.Equal(t, loopback, r.source)
	l := ls.find(func(l *link) bool { return l.holds(loopback) })
	require.NotNil(t, l)
	assert.Equal(t, []any{r.link.name, r.link.mtu, true}, []any{l.name, l.mtu, l.up})
}

func TestCompare(t *testing.T) {
	a, b := netip.MustParsePrefix("10.0.0.1/24"), netip.MustParsePrefix("10.0.0.2/24")
	var got []verbs.Change
	compare(
		links{{index: 1, name: "en0", up: true, addrs: []netip.Prefix{a}}, {index: 2, name: "en1"}, {index: 4, name: "en3"}},
		links{{index: 1, name: "en0", addrs: []netip.Prefix{b}}, {index: 3, name: "en2"}, {index: 4, name: "en3"}},
		func(c verbs.Change) { got = append(got, c) })
	assert.ElementsMatch(t, []verbs.Change{
		{Kind: verbs.AddressChanged, Interface: "en0", Addr: a.Addr(), Down: true},
		{Kind: verbs.AddressChanged, Interface: "en0", Addr: b.Addr()},
		{Kind: verbs.LinkChanged, Interface: "en0", Down: true},
		{Kind: verbs.DeviceChanged, Interface: "en1", Down: true},
		{Kind: verbs.DeviceChanged, Interface: "en2"},
	}, got)
}
