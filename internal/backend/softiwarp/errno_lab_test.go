//go:build lab

package softiwarp

import (
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// connectFrom returns the error of a dial from local, at whatever stage.
func connectFrom(t *testing.T, local netip.Addr, remote netip.AddrPort) error {
	p := New(Config{})
	path, err := p.Route(t.Context(), verbs.Query{Local: local, Remote: remote})
	if err != nil {
		return err
	}
	q, err := p.NewQP(t.Context(), path, conformance.Config())
	if err != nil {
		return err
	}
	defer q.Close()
	_, err = q.Connect(t.Context(), depths)
	return err
}

func TestLabConnectsWhereTCPDoes(t *testing.T) {
	t.Parallel()
	t.Run("RouteOnlyForTCP", func(t *testing.T) {
		if !lab.Isolate(t) {
			return
		}
		lab.Host.Run(t, "ip rule add pref 1 ipproto tcp lookup local && ip rule add pref 2 to 127.0.0.7 unreachable && "+
			"ip rule add pref 3 lookup local && ip rule del pref 0")
		l := listenOn(t, netip.IPv4Unspecified())
		addr := netip.AddrPortFrom(netip.MustParseAddr("127.0.0.7"), l.Addr().Port())
		tcp, err := net.DialTimeout("tcp", addr.String(), 5*time.Second)
		require.NoError(t, err)
		tcp.Close()
		client, _ := connectTo(t, Config{}, addr, l)
		require.True(t, client.Info().Path.Local.IsValid())
	})
	t.Run("NoNetlink", func(t *testing.T) {
		if !lab.Isolate(t) {
			return
		}
		lab.Host.Run(t, "ip addr add fe80::7/64 dev lo nodad")
		lab.DenyNetlink(t)
		l := listenOn(t, netip.IPv6Unspecified())
		for _, host := range []netip.Addr{loopback, netip.IPv6Loopback(), netip.MustParseAddr("fe80::7%lo")} {
			connectTo(t, Config{}, netip.AddrPortFrom(host, l.Addr().Port()), l)
		}
	})
}

func TestLabErrorsNameTheirCause(t *testing.T) {
	t.Parallel()
	if !lab.Isolate(t) {
		return
	}
	var anyAddr netip.Addr
	t.Run("Routes", func(t *testing.T) {
		lab.Host.Run(t, "ip route add blackhole 198.51.100.1 && ip route add prohibit 198.51.100.2 && "+
			"ip route add unreachable 198.51.100.3")
		for remote, want := range map[string]string{
			"198.51.100.1:1": "blackhole", "198.51.100.2:1": "prohibit", "198.51.100.3:1": "a route or a firewall rejects",
			"198.51.100.4:1": "no route to 198.51.100.4",
		} {
			err := connectFrom(t, anyAddr, netip.MustParseAddrPort(remote))
			require.ErrorIs(t, err, verbs.ErrUnreachable)
			require.ErrorContains(t, err, want)
		}
	})
	t.Run("Descriptors", func(t *testing.T) {
		l := listen(t, Config{}, verbs.ListenConfig{})
		restore := lab.LeaveDescriptors(t, 0)
		dialErr := connectFrom(t, anyAddr, l.Addr())
		_, listenErr := New(Config{}).Listen(netip.AddrPortFrom(loopback, 0), verbs.ListenConfig{})
		restore()
		for _, err := range []error{dialErr, listenErr} {
			require.ErrorIs(t, err, syscall.EMFILE)
			require.ErrorContains(t, err, "ulimit -n")
		}
	})
	t.Run("AddressRemoved", func(t *testing.T) {
		addr := netip.MustParseAddr("198.51.100.9")
		lab.Host.Run(t, "ip addr add %v/32 dev lo", addr)
		l := listenOn(t, addr)
		cfg := conformance.Config()
		cfg.FailureTimeout = 2 * time.Second
		q, stale := newActive(t, Config{}, l.Addr(), cfg), newActive(t, Config{}, l.Addr(), cfg)
		done := startConnect(t, q)
		_, err := acceptOne(t, l, cfg)
		require.NoError(t, err)
		require.NoError(t, (<-done).err)
		lab.Host.Run(t, "ip addr del %v/32 dev lo", addr)

		err = conformance.Drive(t, q).Failure()
		require.ErrorIs(t, err, verbs.ErrPeerLost)
		require.ErrorContains(t, err, "no longer has the connection's address 198.51.100.9")
		_, err = stale.Connect(t.Context(), depths)
		require.ErrorIs(t, err, verbs.ErrStalePath)
		require.ErrorIs(t, connectFrom(t, addr, l.Addr()), verbs.ErrNoDevice)
	})
	t.Run("Ports", func(t *testing.T) {
		lab.Host.Run(t, "echo 20000 20000 >/proc/sys/net/ipv4/ip_local_port_range") // of this namespace
		l := listen(t, Config{}, verbs.ListenConfig{})
		dialErr := connectFrom(t, anyAddr, l.Addr())
		require.ErrorIs(t, dialErr, syscall.EADDRNOTAVAIL)
		require.ErrorContains(t, dialErr, "ip_local_port_range")
		_, listenErr := New(Config{}).Listen(netip.AddrPortFrom(loopback, 0), verbs.ListenConfig{})
		require.ErrorIs(t, listenErr, syscall.EADDRINUSE)
		require.ErrorContains(t, listenErr, "ip_local_port_range")
	})
}
