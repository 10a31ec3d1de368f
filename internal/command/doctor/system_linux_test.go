package doctor

import (
	"net"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

func TestLookSeesThePortsUsers(t *testing.T) {
	addr := conntest.Loopback()
	require.NotContains(t, Look().RoCEPortUsers, addr)
	c, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, 4791)))
	require.NoError(t, err)
	defer c.Close()
	h := Look()
	require.Contains(t, h.RoCEPortUsers, addr)
	require.Positive(t, h.SocketBuffer)
}

func FuzzBoundTo(f *testing.F) {
	f.Add("  sl  local_address rem_address\n 12: 0100007F:12B7 00000000:0000 07\n 13: 00000000000000000000000001000000:12B7 0\n")
	f.Fuzz(func(t *testing.T, table string) {
		for _, addr := range boundTo(table, 4791) {
			require.True(t, addr.IsValid())
		}
	})
}
