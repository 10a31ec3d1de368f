package udplink

import (
	"net"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

func TestLoopbackSourceMovesIfTaken(t *testing.T) {
	source := func() netip.Addr {
		path, err := Network{}.Route(t.Context(), verbs.Query{Remote: netip.MustParseAddrPort("127.0.0.1:1")})
		require.NoError(t, err)
		return path.Local
	}
	first := source()
	require.Equal(t, first, source())
	other, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(first, ib.UDPPort)))
	require.NoError(t, err)
	defer other.Close()
	_, err = Network{}.Open(first)
	require.True(t, verbs.Retryable(err))
	require.NotEqual(t, first, source())
}
