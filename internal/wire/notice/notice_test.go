package notice

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestEncoding(t *testing.T) {
	hello := Hello{Version: 1, Flags: Proxied, Heartbeat: 2500 * time.Millisecond}
	require.Equal(t, uint64(0xf27d_01_01_01_0009c4), hello.Notice().Offset())
	n, ok := Parse(0xf27d_01_01_01_0009c4)
	require.True(t, ok)
	require.Equal(t, KindHello, n.Kind)
	require.Equal(t, hello, ParseHello(n.Value))

	require.Equal(t, uint64(0xf27d_06_0000000005), Notice{KindHeartbeat, 1<<40 + 5}.Offset())
	for _, address := range []uint64{0, 0x7fff_ffff_f000, 0xffff_8880_0000_0000} {
		_, ok := Parse(address)
		require.False(t, ok, "%#x", address)
	}
}

func TestHeartbeatIsInRange(t *testing.T) {
	for asked, want := range map[time.Duration]time.Duration{-1: 0, 0: 0, 1: MinHeartbeat, 6 * time.Hour: MaxHeartbeat} {
		require.Equal(t, want, ParseHello(Hello{Heartbeat: asked}.Notice().Value).Heartbeat)
	}
	require.Equal(t, MinHeartbeat, ParseHello(1).Heartbeat, "a peer that asks for too many")
}

func TestAddress(t *testing.T) {
	of := func(s string) Address { return AddressOf(netip.MustParseAddrPort(s)) }
	require.Equal(t, Address(0x679b07_1d2f), of("192.0.2.1:7471"))
	require.Equal(t, of("192.0.2.1:1"), of("[::ffff:192.0.2.1]:1"))
	require.Equal(t, of("[fe80::1%a]:1"), of("[fe80::1%b]:1"))
	require.True(t, of("192.0.2.1:1").SameHost(of("192.0.2.1:2")))
	require.False(t, of("192.0.2.1:1").SameHost(of("192.0.2.2:1")))
}
