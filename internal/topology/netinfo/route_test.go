package netinfo

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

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
