package netinfo

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestLoopback(t *testing.T) {
	q := verbs.Query{Remote: netip.MustParseAddrPort("127.0.0.1:7471")}
	path, err := Route(nil, q)
	require.NoError(t, err)
	assert.Equal(t, q.Remote, path.Remote)
	assert.True(t, path.Local.IsLoopback())
	assert.False(t, path.MTU.Known())

	mtu, err := LinkMTU(path.Interface)
	require.NoError(t, err)
	paths, err := Paths(nil, q)
	require.NoError(t, err)
	require.Len(t, paths, 1)
	assert.Equal(t, mtu, paths[0].MTU.Value)
	assert.Empty(t, paths[0].Components)

	q.Local = netip.MustParseAddr("192.0.2.77")
	_, err = Route(nil, q)
	require.ErrorIs(t, err, verbs.ErrNoDevice)
	q.Local = netip.IPv6Loopback()
	_, err = Route(nil, q)
	require.ErrorIs(t, err, verbs.ErrUnreachable)
	_, err = Route(nil, verbs.Query{})
	require.ErrorIs(t, err, verbs.ErrUnreachable)
}

func TestWatchLeavesNothingBehind(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	var first, second int
	stopFirst, err := Watch(func(c verbs.Change) {
		if c.Interface == "made up" {
			first++
		}
	})
	require.NoError(t, err)
	stopSecond, err := Watch(func(c verbs.Change) {
		if c.Interface == "made up" {
			second++
		}
	})
	require.NoError(t, err)
	publish(verbs.Change{Kind: verbs.LinkChanged, Interface: "made up"})
	stopFirst()
	stopFirst()
	publish(verbs.Change{Kind: verbs.LinkChanged, Interface: "made up"})
	stopSecond()
	assert.Equal(t, [2]int{1, 2}, [2]int{first, second})
	assert.False(t, watched.Load())
}

func BenchmarkRoute(b *testing.B) {
	q := verbs.Query{Remote: netip.MustParseAddrPort("127.0.0.1:7471")}
	for b.Loop() {
		if _, err := Route(nil, q); err != nil {
			b.Fatal(err)
		}
	}
}
