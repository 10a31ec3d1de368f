//go:build linux

package conn_test

import (
	"net"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/provider"
)

func BenchmarkPacketRoundTrip(b *testing.B) {
	over := func(cfg conn.PacketConfig) func(string) (net.PacketConn, error) {
		lc := conn.ListenConfig{Backend: provider.Software, Packet: cfg}
		return func(address string) (net.PacketConn, error) { return lc.ListenPacket(b.Context(), "roce", address) }
	}
	for _, kind := range []struct {
		name   string
		listen func(string) (net.PacketConn, error)
	}{
		{"udp", func(address string) (net.PacketConn, error) { return net.ListenPacket("udp", address) }},
		{"datagram", over(conn.PacketConfig{})},
		{"connected", over(connectOrFail)},
	} {
		b.Run(kind.name, func(b *testing.B) {
			var ends [2]net.PacketConn
			for i := range ends {
				var err error
				ends[i], err = kind.listen(conntest.Loopback().String() + ":0")
				require.NoError(b, err)
			}
			roundTrip := roundTrips(b, ends[0], ends[1])
			roundTrip()
			b.ReportAllocs()
			for b.Loop() {
				roundTrip()
			}
		})
	}
}
