package conn_test

import (
	"context"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// socketsSince returns a function that lists the sockets that have been opened since.
func socketsSince() func() []conn.Socket {
	var last uint64
	for s := range conn.Sockets() {
		last = max(last, s.ID)
	}
	return func() (sockets []conn.Socket) {
		for s := range conn.Sockets() {
			if s.ID > last {
				sockets = append(sockets, s)
			}
		}
		return sockets
	}
}

// socketOf returns the entry of c, which can be any kind of connection.
func socketOf(t *testing.T, c interface{ LocalAddr() net.Addr }) conn.Socket {
	t.Helper()
	for s := range conn.Sockets() {
		if s.Local == c.LocalAddr() { // each has a pointer of its own
			return s
		}
	}
	require.FailNow(t, "it is not in the list", c.LocalAddr())
	return conn.Socket{}
}

// withStreams runs test on a stream over one path, and on one over two.
func withStreams(t *testing.T, test func(t *testing.T, h *twoHosts, client, server *conn.Conn)) {
	for name, rails := range map[string]int{"single": 1, "multipath": 2} {
		t.Run(name, func(t *testing.T) {
			withTwoHosts(t, rails, func(t *testing.T, h *twoHosts) {
				if rails > 1 {
					h.Dialer.Paths = pathsel.Require(qos.Requirements{Survive: qos.Port})
				}
				h.Address = ":7471"
				l := h.Listener(t)
				client, err := h.Dialer.DialStream(t.Context(), "rdma", "10.1.0.2:7471")
				require.NoError(t, err)
				t.Cleanup(client.Abort)
				test(t, h, client, conntest.Accept(t, l))
			})
		})
	}
}

func TestSocketsFollowAStreamToItsEnd(t *testing.T) {
	withStreams(t, func(t *testing.T, _ *twoHosts, client, server *conn.Conn) {
		_, err := client.Write(make([]byte, 100))
		require.NoError(t, err)
		require.EqualValues(t, 100, socketOf(t, client).Unacked)
		_, err = io.ReadFull(server, make([]byte, 30))
		require.NoError(t, err)
		time.Sleep(time.Minute)

		dialed, accepted := socketOf(t, client), socketOf(t, server)
		require.Equal(t, conn.Socket{
			ID: dialed.ID, Kind: conn.KindStream, Opened: dialed.Opened, Dialed: true, State: conn.SocketOpen,
			Local: client.LocalAddr(), Remote: client.RemoteAddr(),
			Info: client.Info(), Stats: client.Stats(), Latency: dialed.Latency,
		}, dialed)
		require.InDelta(t, time.Minute, time.Since(dialed.Opened), float64(time.Second))
		require.InDelta(t, 4*time.Millisecond, dialed.Latency, float64(2*time.Millisecond))
		require.False(t, accepted.Dialed)
		require.EqualValues(t, 70, accepted.Unread)

		require.NoError(t, client.CloseWrite())
		time.Sleep(time.Second)
		require.Equal(t, conn.SocketWriteClosed, socketOf(t, client).State)
		require.Equal(t, conn.SocketPeerClosed, socketOf(t, server).State)

		require.NoError(t, client.Close())
		time.Sleep(time.Minute)
		require.Equal(t, conn.SocketPeerClosed, socketOf(t, server).State)
		require.NoError(t, server.Close())
		for s := range conn.Sockets() {
			require.NotContains(t, []uint64{dialed.ID, accepted.ID}, s.ID)
		}
	})
}

func TestSocketsShowAStreamWhosePeerIsGone(t *testing.T) {
	withStreams(t, func(t *testing.T, h *twoHosts, client, server *conn.Conn) {
		for i := range max(1, len(client.Info().Paths)) {
			h.a.Port(i).Link().Cut()
		}
		go client.Write(make([]byte, 8<<20)) //nolint:errcheck // Close interrupts it
		time.Sleep(time.Second)
		blocked := socketOf(t, client)
		require.Equal(t, conn.SocketOpen, blocked.State)
		require.Positive(t, blocked.Unacked)
		require.Equal(t, blocked.Stats.BytesSent, blocked.Unacked)

		require.NoError(t, client.SetLinger(5))
		go client.Close()
		synctest.Wait()
		require.Equal(t, conn.SocketClosing, socketOf(t, client).State)

		time.Sleep(time.Minute)
		lost := socketOf(t, server)
		require.Equal(t, conn.SocketFailed, lost.State)
		require.ErrorIs(t, lost.Err, conn.ErrPeerLost)
	})
}

func TestSocketsShowAListenerAndWhatWaitsThere(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		list := socketsSince()
		h.Listen.Backlog = 7
		l := h.Listener(t)
		ps := h.script(failsWith(errNobodyThere), nil)
		ps[0].backend, ps[1].backend = provider.Adapter, provider.Software
		c, err := h.Dialer.DialStream(t.Context(), h.Network, l.Addr().String())
		require.NoError(t, err)
		time.Sleep(handshake)

		sockets := list()
		require.Len(t, sockets, 3)
		require.Equal(t, conn.Socket{
			ID: sockets[0].ID, Kind: conn.KindListener, Opened: sockets[0].Opened, State: conn.SocketListening,
			Local: l.Addr(), Bindings: l.Bindings(), Waiting: 1, Backlog: 7,
		}, sockets[0])
		why := socketOf(t, c).Fallback
		require.Len(t, why, 1)
		require.ErrorIs(t, why[0].Err, conn.ErrNoListener)

		c.Abort()
		require.NoError(t, l.Graceful().Close())
		require.Len(t, list(), 1)
		require.Equal(t, conn.SocketDraining, list()[0].State)
		require.NoError(t, l.Close())
		require.Empty(t, list())
	})
}

func TestSocketsShowEndpoints(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		list, ctx := socketsSince(), t.Context()
		l, err := h.Listen.ListenEndpoint(ctx, h.Network, h.Address)
		require.NoError(t, err)
		dialed := make(chan *conn.Endpoint)
		go func() {
			ep, _ := h.Dialer.DialEndpoint(ctx, h.Network, l.Addr().String(), conn.EndpointConfig{InitiatorDepth: 8})
			dialed <- ep
		}()
		time.Sleep(handshake)
		require.Len(t, list(), 1)
		require.Equal(t, conn.KindEndpointListener, list()[0].Kind)
		require.Equal(t, 1, list()[0].Waiting)
		req, err := l.Next(ctx)
		require.NoError(t, err)
		server, err := req.Accept(ctx, conn.EndpointConfig{ResponderDepth: 2})
		require.NoError(t, err)
		client := <-dialed
		require.NoError(t, l.Close())

		require.NoError(t, client.Send(ctx, make([]byte, 10)))
		go client.Send(ctx, make([]byte, 200)) //nolint:errcheck // the counters show the result
		synctest.Wait()
		require.EqualValues(t, 200, socketOf(t, client).Unacked)
		time.Sleep(time.Second)
		require.EqualValues(t, 210, socketOf(t, server).Unread)
		s := socketOf(t, client)
		require.Equal(t, conn.Socket{
			ID: s.ID, Kind: conn.KindEndpoint, Opened: s.Opened, Dialed: true, State: conn.SocketOpen,
			Local: client.LocalAddr(), Remote: client.RemoteAddr(), Info: client.Info(), Latency: s.Latency,
			EndpointStats: conn.EndpointStats{Sends: 2, BytesSent: 210},
		}, s)
		require.Equal(t, []string{"InitiatorDepth: the device and the peer allow 2, not 8"}, s.Info.Unapplied)

		require.NoError(t, client.Close())
		time.Sleep(time.Second)
		require.Equal(t, conn.SocketPeerClosed, socketOf(t, server).State)
		server.Abort()
		require.Empty(t, list())
	})
}

func TestSocketsShowPacketConns(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		list := socketsSince()
		server, err := h.Listen.ListenPacket(t.Context(), h.Network, h.Address)
		require.NoError(t, err)
		client, err := h.Dialer.DialPacket(t.Context(), h.Network, server.LocalAddr().String())
		require.NoError(t, err)
		_, err = h.Dialer.DialPacket(t.Context(), h.Network, "10.1.0.2:9")
		require.Error(t, err)
		_, err = client.Write([]byte("hello"))
		require.NoError(t, err)

		require.Len(t, list(), 2)
		require.Nil(t, socketOf(t, server).Remote)
		s := socketOf(t, client)
		require.Equal(t, conn.Socket{
			ID: s.ID, Kind: conn.KindPacket, Opened: s.Opened, Dialed: true, State: conn.SocketOpen,
			Local: client.LocalAddr(), Remote: client.RemoteAddr(), Bindings: client.Bindings(), PacketStats: client.Stats(),
		}, s)
		require.NoError(t, client.Close())
		require.NoError(t, server.Close())
		require.Empty(t, list())
	})
}

func TestAListedConnectionIsStillCollected(t *testing.T) {
	list, s := socketsSince(), softwareIWARP()
	l := s.Listener(t)
	_, err := s.Dialer.DialContext(context.Background(), s.Network, l.Addr().String())
	require.NoError(t, err)
	server := conntest.Accept(t, l)
	// The collection happens in the middle of an iteration, whose results are kept.
	kept := list()
	for range conn.Sockets() {
		collectUntil(t, func() bool { return len(list()) == 2 })
	}
	_, err = server.Read(make([]byte, 1))
	require.ErrorIs(t, err, io.EOF)
	require.NotEmpty(t, kept)
}

// BenchmarkSockets lists idle streams of software iWARP, for which it asks the kernel.
func BenchmarkSockets(b *testing.B) {
	const pairs = 250
	s := softwareIWARP()
	l := s.Listener(b)
	for range pairs {
		c, err := s.Dialer.DialStream(b.Context(), s.Network, l.Addr().String())
		require.NoError(b, err)
		b.Cleanup(c.Abort)
		conntest.Accept(b, l)
	}
	listed := 0
	for b.Loop() {
		for range conn.Sockets() {
			listed++
		}
	}
	b.ReportMetric(float64(b.Elapsed())/float64(listed), "ns/socket")
}
