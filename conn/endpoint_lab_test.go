//go:build lab && linux

package conn_test

import (
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

func TestLabEndpoints(t *testing.T) {
	eachDeviceInItsOwnGuest(t, func(t *testing.T, s conntest.Setup) {
		s.Dialer.FailureTimeout, s.Listen.FailureTimeout = time.Minute, time.Minute
		checkEndpoints(t, func(*testing.T) conntest.Setup { return s })
		newEndpointTest(t, s).run("MappedMemory", checkMappedMemory)
	})
}

// ucmatose's server sends its messages first, takes as many back, and disconnects.
func TestLabUcmatose(t *testing.T) {
	const connections, count, size = 2, 10, 5000
	cfg := conn.EndpointConfig{ReceiveDepth: count, ReceiveSize: size}
	send := func(t endpointTest, ep *conn.Endpoint) {
		message := conn.Work{Op: conn.OpSend, Buf: t.alloc(ep, size)}
		require.NoError(t, ep.Post(slices.Repeat([]conn.Work{message}, count)...))
	}
	receive := func(t endpointTest, ep *conn.Endpoint) {
		for range count {
			n, err := ep.Receive(t.ctx, make([]byte, size))
			require.NoError(t, err)
			require.Equal(t, size, n)
		}
	}
	eachLabBackend(t, func(t *testing.T, b labBackend, here lab.Machine) {
		linux := lab.Guest(t, 1)
		start := func(t endpointTest, role string, addr netip.AddrPort) *lab.Process {
			return linux.Start(t, "stdbuf -oL ucmatose %s %v -p %d -c %d -C %d -S %d", role, addr.Addr(), addr.Port(), connections, count, size)
		}
		ours := newEndpointTest(t, b.setup(netip.AddrPortFrom(here.Addr(b.rail), 0)))
		ours.run("client", func(t endpointTest) {
			addr := netip.AddrPortFrom(linux.Addr(b.rail), lab.Port(t))
			server := start(t, "-b", addr)
			linux.WaitListening(t, addr.Port())
			var eps [connections]*conn.Endpoint
			release := b.holdEarlyData(t.T) // ucmatose sends as soon as it has accepted the last
			for i := range eps {
				var err error
				eps[i], err = t.Dialer.DialEndpoint(t.ctx, t.Network, addr.String(), cfg)
				require.NoError(t, err)
				defer eps[i].Abort()
			}
			release()
			for _, ep := range eps {
				receive(t, ep)
				send(t, ep)
			}
			for _, ep := range eps {
				_, err := ep.Receive(t.ctx)
				require.ErrorIs(t, err, conn.ErrDisconnected)
			}
			require.Contains(t, server.Wait(), "data transfers complete")
		})
		ours.run("server", func(t endpointTest) {
			l := t.listen()
			client := start(t, "-s", l.Addr().(*net.TCPAddr).AddrPort())
			var eps [connections]*conn.Endpoint
			for i := range eps {
				req, err := l.Next(t.ctx)
				require.NoError(t, err)
				require.Equal(t, []int{1, 1}, []int{req.InitiatorDepth, req.ResponderDepth})
				eps[i] = t.accept(req, cfg)
			}
			// siw fails a handshake if data is queued behind the Reply.
			client.WaitFor("receiving data transfers")
			for _, ep := range eps {
				send(t, ep)
			}
			for _, ep := range eps {
				receive(t, ep)
			}
			for _, ep := range eps {
				require.NoError(t, ep.Close())
			}
			require.Contains(t, client.Wait(), "data transfers complete")
		})
	})
}
