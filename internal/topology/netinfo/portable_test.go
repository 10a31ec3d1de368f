package netinfo

import (
	"net/netip"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestPortableAgreesWithTheSystem(t *testing.T) {
	loopback := netip.MustParseAddr("127.0.0.1")
	ls, err := portableLinks()
	require.NoError(t, err)
	r, err := portableLookUp(netip.Addr{}, loopback, nil)
	require.NoError(t, err)
	assert.True(t, r.toSelf)
	assert.Equal(t, loopback, r.source)
	l := ls.find(func(l *link) bool { return l.holds(loopback) })
	require.NotNil(t, l)
	assert.Equal(t, []any{r.link.name, r.link.mtu, true}, []any{l.name, l.mtu, l.up})
}

func TestCompare(t *testing.T) {
	a, b := netip.MustParsePrefix("10.0.0.1/24"), netip.MustParsePrefix("10.0.0.2/24")
	var got []verbs.Change
	publishDifferences(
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

// The list of links is cached, so a look-up can be the first to find that an address has gone.
func TestALookUpFromAnAddressThatHasGone(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("its sockets have other error numbers")
	}
	_, err := portableLookUp(netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("127.0.0.1"), nil)
	require.ErrorIs(t, err, verbs.ErrNoDevice)
}
