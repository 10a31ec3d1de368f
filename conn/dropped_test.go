package conn_test

import (
	"context"
	"io"
	"net"
	"net/netip"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider/roce"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// collectUntil runs the garbage collector until done returns true.
func collectUntil(t *testing.T, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(20 * time.Second); !done(); time.Sleep(time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "nothing was collected")
		runtime.GC()
	}
}

// collectGarbage returns once the cleanups of what is unreachable have had time to run.
func collectGarbage() {
	for range 3 {
		runtime.GC()
		time.Sleep(2 * time.Millisecond)
	}
}

func softwareRoCE() conntest.Setup {
	return over(roce.Software(roce.Config{}), netip.AddrPortFrom(conntest.Loopback(), 0).String())
}

func TestDroppedConnIsClosed(t *testing.T) {
	type opener func(t *testing.T) (l net.Listener, dial func() (net.Conn, error))
	ours := func(t *testing.T, s conntest.Setup) (net.Listener, func() (net.Conn, error)) {
		l := s.Listener(t)
		return l, func() (net.Conn, error) { return s.Dialer.Dial(s.Network, l.Addr().String()) }
	}
	for name, open := range map[string]opener{
		"tcp": func(t *testing.T) (net.Listener, func() (net.Conn, error)) {
			l, err := net.Listen("tcp", "127.0.0.1:0")
			require.NoError(t, err)
			t.Cleanup(func() { l.Close() })
			return l, func() (net.Conn, error) { return net.Dial("tcp", l.Addr().String()) }
		},
		"iwarp": func(t *testing.T) (net.Listener, func() (net.Conn, error)) { return ours(t, softwareIWARP()) },
		"roce":  func(t *testing.T) (net.Listener, func() (net.Conn, error)) { return ours(t, softwareRoCE()) },
		"multipath": func(t *testing.T) (net.Listener, func() (net.Conn, error)) {
			f, a, b := simfabric.Pair(simfabric.Config{}, 2)
			t.Cleanup(f.Close)
			s := conntest.Setup{Network: "rdma", Address: ":7471", Listen: conn.ListenConfig{Providers: b.Providers()}}
			d := conn.Dialer{Providers: a.Providers(), Paths: pathsel.Require(qos.Requirements{Survive: qos.Port})}
			return s.Listener(t), func() (net.Conn, error) { return d.Dial("rdma", "10.1.0.2:7471") }
		},
	} {
		t.Run(name, func(t *testing.T) {
			change := statsSince()
			l, dial := open(t)
			client, err := dial()
			require.NoError(t, err)
			server, err := l.Accept()
			require.NoError(t, err)

			// Only a blocked Read refers to the client, which then writes and drops it.
			go func() {
				buf := make([]byte, 5)
				n, _ := io.ReadFull(client, buf)
				_, _ = client.Write(buf[:n])
			}()
			collectGarbage()
			_, err = server.Write([]byte("hello"))
			require.NoError(t, err)

			var got []byte
			ended := make(chan error, 1)
			go func() {
				var err error
				got, err = io.ReadAll(server)
				ended <- err
			}()
			collectUntil(t, func() bool { return len(ended) > 0 })
			require.NoError(t, <-ended)
			require.Equal(t, "hello", string(got))
			require.NoError(t, server.Close())
			collectUntil(t, func() bool { return change().Open <= 0 })
		})
	}
}

func TestBlockedCallKeepsAConnOpen(t *testing.T) {
	s := softwareIWARP()
	l := s.Listener(t)
	client, err := s.Dialer.Dial(s.Network, l.Addr().String())
	require.NoError(t, err)
	server := conntest.Accept(t, l)
	result := make(chan error)
	go func(c net.Conn) {
		_, err := c.Read(make([]byte, 1))
		result <- err
	}(client)
	collectGarbage()
	_, err = server.Write([]byte{1})
	require.NoError(t, err)
	require.NoError(t, <-result)
}

// acceptAndDrop returns an endpoint whose peer has been given to use, and then dropped.
func acceptAndDrop(t *testing.T, use func(*conn.Endpoint)) *conn.Endpoint {
	s := softwareIWARP()
	l, err := s.Listen.ListenEndpoint(t.Context(), s.Network, s.Address)
	require.NoError(t, err)
	defer l.Close()
	go func() {
		if req, err := l.Next(t.Context()); err == nil {
			if ep, err := req.Accept(t.Context(), conn.EndpointConfig{}); err == nil {
				use(ep)
			}
		}
	}()
	client, err := s.Dialer.DialEndpoint(t.Context(), s.Network, l.Addr().String(), conn.EndpointConfig{})
	require.NoError(t, err)
	t.Cleanup(client.Abort)
	return client
}

func TestDroppedEndpointIsClosed(t *testing.T) {
	received := make(chan error, 1)
	client := acceptAndDrop(t, func(ep *conn.Endpoint) {
		_, err := ep.Receive(context.Background())
		received <- err
	})
	collectGarbage()
	require.NoError(t, client.Send(t.Context()))
	require.NoError(t, <-received)
	collectUntil(t, func() bool { return client.Err() != nil })
	require.ErrorIs(t, client.Err(), conn.ErrDisconnected)
}

func TestDroppedEndpointServesExposedMemoryUntilThePeerLeaves(t *testing.T) {
	collectGarbage()
	change := statsSince()
	exposed := make(chan conn.Remote)
	client := acceptAndDrop(t, func(ep *conn.Endpoint) {
		if x, err := ep.Expose([]byte("hello"), conn.RemoteRead); err == nil {
			exposed <- x.Remote()
		}
	})
	remote, got := <-exposed, make([]byte, 5)
	collectGarbage()
	require.NoError(t, client.Read(t.Context(), remote, got))
	require.Equal(t, "hello", string(got))
	require.NoError(t, client.Close())
	collectUntil(t, func() bool { return change().Open <= 0 })
}

func TestDroppedPacketConnFreesItsPort(t *testing.T) {
	s := softwareRoCE()
	c, err := s.Listen.ListenPacket(t.Context(), s.Network, s.Address)
	require.NoError(t, err)
	address := c.LocalAddr().String()
	_, err = s.Listen.ListenPacket(t.Context(), s.Network, address)
	require.Error(t, err)
	runtime.KeepAlive(c)
	collectUntil(t, func() bool {
		again, err := s.Listen.ListenPacket(t.Context(), s.Network, address)
		return err == nil && again.Close() == nil
	})
}

// The collector runs outside the bubble, so closing the connection would be fatal.
func TestConnDroppedInVirtualTimeIsLeftAlone(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		l := h.Listener(t)
		_, err := h.Dialer.Dial(h.Network, l.Addr().String())
		require.NoError(t, err)
		server := conntest.Accept(t, l)
		collectGarbage()
		_, err = server.Ping(t.Context())
		require.NoError(t, err)
	})
}
