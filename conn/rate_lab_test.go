//go:build lab

package conn_test

import (
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/roce"
)

// All of the write takes 40 s to arrive, and a chunk of the window 20 s.
func TestLabAWriteIsReadableAsItArrives(t *testing.T) {
	t.Parallel()
	for network, p := range map[string]provider.Provider{
		"tcp": nil, "iwarp": iwarp.Software(iwarp.Config{}), "roce": roce.Software(roce.Config{}),
	} {
		t.Run(network, func(t *testing.T) {
			t.Parallel()
			if !lab.Isolate(t) {
				return
			}
			link := lab.NewLink(t, lab.Shape{RoundTrip: time.Millisecond})
			client, server := streamOrTCP(t, p, link.Far)
			data := make([]byte, 2<<20)
			write := func() { _, _ = client.Write(data) } // the reader notices a failure
			for range 2 {
				go write()
				_, err := io.CopyN(io.Discard, server, int64(len(data)))
				require.NoError(t, err)
			}

			link.Set(lab.Shape{RoundTrip: time.Millisecond, BitsPerSecond: 400e3, Queue: time.Minute})
			go write()
			var longest time.Duration
			buf := make([]byte, len(data))
			for read := 0; read < 100<<10; {
				start := time.Now()
				require.NoError(t, server.SetReadDeadline(start.Add(10*time.Second)))
				n, err := server.Read(buf)
				require.NoError(t, err)
				read += n
				longest = max(longest, time.Since(start))
			}
			t.Logf("the longest wait was %v", longest)
		})
	}
}

// streamOrTCP returns the ends of a stream to addr over p, or of a TCP connection if p is nil.
func streamOrTCP(t *testing.T, p provider.Provider, addr netip.Addr) (client, server net.Conn) {
	address := netip.AddrPortFrom(addr, 0).String()
	if p != nil {
		c, s := over(p, address).Pair(t)
		t.Cleanup(func() {
			s.Abort()
			// The client must hear of that, or its socket goes on sending.
			_, _ = c.Read(make([]byte, 1))
			c.Abort()
		})
		return c, s
	}
	l, err := net.Listen("tcp", address)
	require.NoError(t, err)
	defer l.Close()
	client, err = net.Dial("tcp", l.Addr().String())
	require.NoError(t, err)
	t.Cleanup(func() { client.Close() })
	server, err = l.Accept()
	require.NoError(t, err)
	t.Cleanup(func() { server.Close() })
	return client, server
}
