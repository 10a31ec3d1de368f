//go:build lab

package iwarp_test

import (
	"fmt"
	"io"
	"net"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// BenchmarkLabEthernetMTU measures streams between two software ends, over a loopback
// interface whose MTU is 1500. It needs nothing else of this package's tests, so that it
// can be copied into an earlier version for comparison.
func BenchmarkLabEthernetMTU(b *testing.B) {
	if !lab.Isolate(b) {
		return
	}
	lab.Host.Run(b, "ip link set lo mtu 1500")
	for _, size := range []int{4 << 10, 1 << 20} {
		b.Run(fmt.Sprintf("Bulk/%d", size), func(b *testing.B) {
			c := dialBenchmark(b, listenBenchmark(b, func(c net.Conn) { _, _ = io.Copy(io.Discard, c) }))
			defer c.Close()
			data := make([]byte, size)
			b.SetBytes(int64(size))
			for b.Loop() {
				_, err := c.Write(data)
				require.NoError(b, err)
			}
		})
	}
	for _, size := range []int{64, 16 << 10} {
		data := make([]byte, size)
		roundTrip := func(b *testing.B, c net.Conn) {
			_, err := c.Write(data)
			require.NoError(b, err)
			_, err = io.ReadFull(c, data)
			require.NoError(b, err)
		}
		echo := func(c net.Conn) { _, _ = io.Copy(c, c) }
		b.Run(fmt.Sprintf("RoundTrip/%d", size), func(b *testing.B) {
			c := dialBenchmark(b, listenBenchmark(b, echo))
			defer c.Close()
			for b.Loop() {
				roundTrip(b, c)
			}
		})
		// This includes the frames that are sent before the peer's hello has arrived.
		b.Run(fmt.Sprintf("DialAndRoundTrip/%d", size), func(b *testing.B) {
			l := listenBenchmark(b, echo)
			for b.Loop() {
				c := dialBenchmark(b, l)
				roundTrip(b, c)
				require.NoError(b, c.Close())
			}
		})
	}
}

// listenBenchmark returns a listener that calls serve for each connection. The dialer
// reports what goes wrong.
func listenBenchmark(b *testing.B, serve func(net.Conn)) net.Listener {
	l, err := conn.Listen("iwarp", "127.0.0.1:0")
	require.NoError(b, err)
	b.Cleanup(func() { l.Close() })
	go func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			go func() {
				defer c.Close()
				serve(c)
			}()
		}
	}()
	return l
}

func dialBenchmark(b *testing.B, l net.Listener) net.Conn {
	c, err := conn.Dial("iwarp", l.Addr().String())
	require.NoError(b, err)
	return c
}
