package conn_test

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

func served(l *conn.Listener) (addrs []string) {
	for _, b := range l.Bindings() {
		if b.Err == nil {
			addrs = append(addrs, verbs.Name(b.Provider)+" "+b.Addr.Addr().String())
		}
	}
	return addrs
}

func TestBacklog(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		h.Listen.Backlog = 2
		l := h.Listener(t)
		h.Dial(t, l)
		h.Dial(t, l)
		_, err := h.Dialer.Dial("rdma", l.Addr().String())
		requireFatal(t, err, "dial", syscall.ECONNREFUSED)
		require.ErrorContains(t, err, "backlog is full")
		require.Equal(t, 2, h.b.Port(0).Device().QueuePairs())

		// A dialer keeps trying, and gets the first place that comes free.
		time.AfterFunc(3*time.Second, func() { conntest.Accept(t, l) })
		start := time.Now()
		h.Dial(t, l)
		require.Greater(t, time.Since(start), 3*time.Second)
	})
}

func TestUnfinishedHandshakesGiveUpTheirPlaces(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		var failed []error
		h.Listen.Backlog, h.Listen.FailureTimeout = 1, time.Second
		h.Listen.Trace = &conn.Trace{AttemptFailed: func(a conn.Attempt) { failed = append(failed, a.Err) }}
		l := h.Listener(t)

		// The dialer falls silent before it can commit its attempt.
		h.script(nil, hangs)
		h.Filter(func(p simfabric.Packet) simfabric.Verdict { return simfabric.Verdict{Drop: p.Type == simfabric.Data} })
		h.Dial(t, l)
		requireNoneWaiting(t, l)
		synctest.Wait()
		require.Len(t, failed, 1)
		require.ErrorIs(t, failed[0], conn.ErrPeerLost)

		h.Filter(nil)
		h.Dial(t, l)
		conntest.Accept(t, l)
	})
}

func TestStrangersDoNotFailAccept(t *testing.T) {
	s := softwareIWARP()
	l := s.Listener(t)
	for _, junk := range []string{"", "GET / HTTP/1.1\r\nHost: storage\r\n\r\n", "MPA ID Req Frame\x40\x01\x00\x03abc"} {
		c, err := net.Dial("tcp", l.Addr().String())
		require.NoError(t, err)
		defer c.Close()
		_, err = c.Write([]byte(junk))
		require.NoError(t, err)
	}
	client := s.Dial(t, l)
	require.Equal(t, client.LocalAddr().String(), conntest.Accept(t, l).RemoteAddr().String())
}

func TestListenerClose(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		l := h.Listener(t)
		kept := h.Dial(t, l)
		accepted := conntest.Accept(t, l)
		dropped := h.Dial(t, l)
		time.Sleep(handshake)
		require.NoError(t, l.Close())

		_, err := dropped.Read(make([]byte, 1))
		requireFatal(t, err, "read", conn.ErrPeerLost)
		require.NoError(t, kept.Close())
		conntest.RequireStream(t, accepted, nil)
		_, err = h.Dialer.Dial("rdma", l.Addr().String())
		require.ErrorIs(t, err, conn.ErrNoListener)
		requireFatal(t, l.Close(), "close", net.ErrClosed)
		require.ErrorIs(t, l.SetDeadline(time.Now()), net.ErrClosed)

		h.Address = l.Addr().String()
		again := h.Listener(t)
		require.NoError(t, again.SetDeadline(time.Now().Add(time.Second)))
		_, err = again.Accept()
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		require.NoError(t, again.SetDeadline(time.Time{}))
		time.AfterFunc(time.Second, func() { again.Close() })
		_, err = again.Accept()
		requireFatal(t, err, "accept", net.ErrClosed)
	})
}

func TestWildcardFollowsDevices(t *testing.T) {
	withTwoHosts(t, 2, func(t *testing.T, h *twoHosts) {
		h.Address = ":7471"
		l := h.Listener(t)
		connect := func(host string) (server *conn.Conn) {
			t.Helper()
			time.Sleep(time.Second)
			c, err := h.Dialer.Dial("rdma", host+":7471")
			require.NoError(t, err)
			t.Cleanup(func() { c.Close() })
			return conntest.Accept(t, l)
		}
		first := connect("10.1.0.2")

		h.b.Port(0).Device().Remove()
		_, err := first.Read(make([]byte, 1))
		requireFatal(t, err, "read", conn.ErrDeviceRemoved)
		require.ErrorIs(t, err, syscall.ENODEV)
		connect("10.2.0.2")
		require.Equal(t, []string{"roce/simulated 10.2.0.2"}, served(l))

		h.b.Port(0).Device().Restore()
		connect("10.1.0.2")
		h.b.AddDevice().AddPort(h.Switch("rail1"), netip.MustParseAddr("10.1.0.99"))
		connect("10.1.0.99")
		require.Len(t, served(l), 3)
	})
}

func TestListenerOutlivesItsOnlyDevice(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		l := h.Listener(t)
		h.b.Port(0).Device().Remove()
		requireNoneWaiting(t, l)
		require.Empty(t, served(l))
		h.b.Port(0).Device().Restore()
		time.Sleep(time.Second)
		h.Dial(t, l)
		conntest.Accept(t, l)
	})
}

func TestPortHeldByTCP(t *testing.T) {
	tcp, err := net.Listen("tcp", ":0")
	require.NoError(t, err)
	defer tcp.Close()
	s := softwareIWARP()
	s.Network, s.Address = "rdma", tcp.Addr().String()
	_, err = s.Listen.Listen(t.Context(), s.Network, s.Address)
	require.ErrorContains(t, err, "iwarp/software: bind: ")
	require.ErrorContains(t, err, "TCP")
	if runtime.GOOS != "windows" {
		require.ErrorIs(t, err, syscall.EADDRINUSE)
	}

	// Another provider still listens, and iWARP joins it once the port is free.
	f, _, b := simfabric.Pair(simfabric.Config{}, 1)
	defer f.Close()
	s.Listen.Providers = append(b.Providers(), iwarp.Software(iwarp.Config{}))
	l := s.Listener(t)
	require.Equal(t, []string{"roce/simulated 10.1.0.2"}, served(l))
	require.True(t, slices.ContainsFunc(l.Bindings(), func(b conn.Attempt) bool { return b.Err != nil && !errors.Is(b.Err, conn.ErrNoDevice) }))
	require.NoError(t, tcp.Close())
	require.Eventually(t, func() bool { return len(served(l)) == 2 }, time.Minute, 20*time.Millisecond)
	s.Dial(t, l)
}

func TestSoftwareRoCEListensOnlyOnRequest(t *testing.T) {
	listensOnRoCE := func(lc conn.ListenConfig) bool {
		l := conntest.Setup{Network: "rdma", Address: conntest.Loopback().String() + ":0", Listen: lc}.Listener(t)
		return slices.ContainsFunc(l.Bindings(), func(b conn.Attempt) bool { return verbs.Name(b.Provider) == "roce/software" })
	}
	require.False(t, listensOnRoCE(conn.ListenConfig{}))
	require.True(t, listensOnRoCE(conn.ListenConfig{SoftwareRoCE: true}))
}

// A server that is stopped by a Close elsewhere, and closes too, can rely on that.
func TestEveryCloseFreesThePort(t *testing.T) {
	lc, address := conn.ListenConfig{Backend: provider.Software}, conntest.Loopback().String()+":0"
	for range 300 {
		l, err := lc.Listen(t.Context(), "iwarp", address)
		require.NoError(t, err)
		address = l.Addr().String()
		go l.Close()
		_, err = l.Accept()
		require.ErrorIs(t, err, net.ErrClosed)
		require.ErrorIs(t, l.Close(), net.ErrClosed)

		e, err := lc.ListenEndpoint(t.Context(), "iwarp", address)
		require.NoError(t, err)
		go e.Close()
		_, err = e.Next(t.Context())
		require.ErrorIs(t, err, net.ErrClosed)
		require.ErrorIs(t, e.Close(), net.ErrClosed)
	}
}
