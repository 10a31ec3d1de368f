//go:build lab && linux

package conn_test

import (
	"net"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// Each subtest has plain TCP as its control.
func TestLabDialOnARestrictedHost(t *testing.T) {
	isolated := func(name string, test func(t *testing.T, address string)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if lab.Isolate(t) {
				test(t, conntest.Setup{Network: "iwarp", Address: "127.0.0.1:7471"}.Listener(t).Addr().String())
			}
		})
	}
	requireConnects := func(t *testing.T, address string) {
		for _, dial := range []func() (net.Conn, error){
			func() (net.Conn, error) { return net.Dial("tcp", address) },
			func() (net.Conn, error) { return conn.Dial("rdma", address) },
		} {
			c, err := dial()
			require.NoError(t, err)
			if ours, ok := c.(*conn.Conn); ok {
				require.Equal(t, "iwarp", ours.Info().Network)
				require.False(t, ours.Info().Remembered)
			}
			c.Close()
		}
	}

	isolated("NoDescriptor", func(t *testing.T, address string) {
		restore := lab.LeaveDescriptors(t, 0)
		_, control := net.Dial("tcp", address)
		_, err := conn.Dial("rdma", address)
		restore()
		require.ErrorIs(t, control, syscall.EMFILE)
		require.ErrorIs(t, err, syscall.EMFILE)
		require.ErrorContains(t, err, address+": too many open files; raise ulimit -n [")
		require.NotErrorIs(t, err, conn.ErrNoDevice)
		require.NotErrorIs(t, err, conn.ErrUnreachable)
		require.NotContains(t, err.Error(), "no route")
		requireConnects(t, address)
	})

	isolated("NoNetlink", func(t *testing.T, address string) {
		lab.DenyNetlink(t)
		requireConnects(t, address)
	})

	isolated("OnlyTCPIsRouted", func(t *testing.T, address string) {
		lab.Host.Run(t, "ip rule add pref 1 ipproto tcp lookup local && ip rule add pref 2 prohibit && ip rule delete pref 0")
		requireConnects(t, address)
	})

	isolated("ListenOnAMissingAddress", func(t *testing.T, _ string) {
		_, err := conn.Listen("rdma", "10.9.0.77:7000")
		require.ErrorContains(t, err, "10.9.0.77:7000: this host has no address 10.9.0.77")
		require.ErrorIs(t, err, conn.ErrNoDevice)
		require.ErrorIs(t, err, syscall.EADDRNOTAVAIL)
	})

	isolated("NoFreePort", func(t *testing.T, address string) {
		lab.Host.Run(t, "echo 7471 7471 >/proc/sys/net/ipv4/ip_local_port_range")
		_, control := net.Dial("tcp", address)
		require.ErrorIs(t, control, syscall.EADDRNOTAVAIL)
		_, err := conn.Dial("iwarp", address)
		require.ErrorIs(t, err, syscall.EADDRNOTAVAIL)
		require.ErrorContains(t, err, "ip_local_port_range")
	})
}
