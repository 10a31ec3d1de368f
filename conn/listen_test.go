package conn_test

import (
	"errors"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider/iwarp"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

// served describes the bindings of l that have a socket.
func served(l *conn.Listener) (addrs []string) {
	for _, b := range l.Bindings() {
		if b.Err == nil {
			addrs = append(addrs, verbs.Name(b.Provider)+" "+b.Addr.Addr().String())
		}
	}
	return addrs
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

func TestPortHeldByTCP(t *testing.T) {
	tcp, err := net.Listen("tcp", ":0")
	require.NoError(t, err)
	defer tcp.Close()
	s := softwareIWARP()
	s.Network, s.Address = "rdma", tcp.Addr().String()
	_, err = s.Listen.Listen(t.Context(), s.Network, s.Address)
	require.ErrorContains(t, err, "[iwarp/software: bind]")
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
	failed := func(b conn.Attempt) bool { return b.Err != nil && !errors.Is(b.Err, conn.ErrNoDevice) }
	require.True(t, slices.ContainsFunc(l.Bindings(), failed))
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
