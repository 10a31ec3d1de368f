//go:build lab && linux

package roce_test

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/backend/softib/udplink"
	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/roce"
)

// These tests run in a network namespace of their own, on addresses of one veth pair.

const addVeth = "ip link add near type veth peer name far && ip link set near up && ip link set far up"

// addAddrs gives the interface "near" some addresses, each alone in its subnet.
func addAddrs(t *testing.T, texts ...string) (addrs []netip.Addr) {
	for _, text := range texts {
		addr := netip.MustParseAddr(text)
		if addr.Is6() {
			text += " nodad"
		}
		lab.Host.Run(t, "ip addr add %s dev near", text)
		addrs = append(addrs, addr)
	}
	return addrs
}

// between returns the settings for streams from one local address to another.
func between(from, to netip.Addr) conntest.Setup {
	s := streams(roce.Software(roce.Config{}), to)
	s.Dialer.Source = from
	return s
}

func requireStream(t *testing.T, s conntest.Setup) {
	l := s.Listener(t)
	client, server := s.Dial(t, l), conntest.Accept(t, l)
	go echo(server) //nolint:errcheck // the client checks it
	requireEcho(t, client, 100_000)
}

func TestLabSoftwareNamesTheCause(t *testing.T) {
	t.Parallel()
	if !lab.Isolate(t) {
		return
	}
	const failureTimeout = 2 * time.Second
	// Rules for single addresses have to come before the table of local ones.
	lab.Host.Run(t, addVeth+" && ip rule add pref 100 lookup local && ip rule del pref 0")
	// firewall returns a command that applies a verdict to RoCE from the address %[1]v to %[2]v.
	firewall := func(hook, verdict string) string {
		return "nft 'add table ip t; add chain ip t " + hook + " { type filter hook " + hook + " priority 0; }; " +
			"add rule ip t " + hook + " ip saddr %[1]v ip daddr %[2]v udp dport 4791 " + verdict + "'"
	}

	for i, test := range []struct {
		name, prefix, fault, want string
	}{
		{"AddressRemoved", "", "ip addr del %[1]v/32 dev near # %[2]v", "the local address 192.0.2.1 has been removed"},
		{"IPv6AddressRemoved", "fd00::", "ip addr del %[1]v/128 dev near # %[2]v", "address fd00::3 has been removed"},
		{"Firewall", "", firewall("output", "drop"), "this host's firewall"},
		{"NoRoute", "", "ip rule add pref 1 from %v to %v unreachable", "no interface that is up has a route"},
		{"Prohibited", "", "ip rule add pref 1 from %v to %v prohibit", "a prohibit route"},
		{"Blackhole", "", "ip rule add pref 1 from %v to %v blackhole", "a blackhole route"},
	} {
		prefix := cmp.Or(test.prefix, "192.0.2.")
		addrs := addAddrs(t, fmt.Sprint(prefix, 2*i+1), fmt.Sprint(prefix, 2*i+2))
		t.Run(test.name, func(t *testing.T) {
			t.Parallel()
			s := between(addrs[0], addrs[1])
			s.Dialer.FailureTimeout = failureTimeout
			l := s.Listener(t)
			c := s.Dial(t, l)
			t.Cleanup(conntest.Accept(t, l).Abort)
			lab.Host.Run(t, test.fault, addrs[0], addrs[1])
			_, _ = c.Write([]byte{1})
			_, err := io.ReadAll(c)
			t.Log(err)
			require.ErrorContains(t, err, test.want)
			require.ErrorIs(t, err, conn.ErrPeerLost)
			require.NotContains(t, err.Error(), "peer")
		})
	}

	for i, test := range []struct{ name, hook, verdict, want string }{
		{"DialDropped", "output", "drop", "this host's firewall"},
		{"DialRejected", "input", "reject with icmp type admin-prohibited", "192.0.2.104 reports by ICMP"},
	} {
		addrs := addAddrs(t, fmt.Sprint("192.0.2.", 2*i+101), fmt.Sprint("192.0.2.", 2*i+102))
		t.Run(test.name, func(t *testing.T) {
			t.Parallel()
			lab.Host.Run(t, firewall(test.hook, test.verdict), addrs[0], addrs[1])
			s := between(addrs[0], addrs[1])
			s.Dialer.FailureTimeout = failureTimeout
			_, err := s.Dialer.Dial(s.Network, s.Listener(t).Addr().String())
			t.Log(err)
			require.ErrorContains(t, err, test.want)
			require.ErrorIs(t, err, conn.ErrUnreachable)
		})
	}
}

func TestLabSoftwareOnARestrictedHost(t *testing.T) {
	t.Parallel()
	if !lab.Isolate(t) {
		return
	}
	lab.Host.Run(t, addVeth)
	open := func(addr netip.Addr) error {
		port, err := udplink.Network{}.Open(addr)
		if err == nil {
			_ = port.Close()
		}
		return err
	}

	t.Run("NoDescriptors", func(t *testing.T) {
		for spare := range 3 {
			restore := lab.LeaveDescriptors(t, spare)
			err := open(conntest.Loopback())
			restore()
			require.ErrorIs(t, err, syscall.EMFILE)
			require.ErrorContains(t, err, "ulimit -n")
			require.NotErrorIs(t, err, conn.ErrNoDevice)
		}
	})

	t.Run("NoPorts", func(t *testing.T) {
		const set = "echo %s >/proc/sys/net/ipv4/ip_local_port_range"
		lab.Host.Run(t, set, "4791 4791")
		defer lab.Host.Run(t, set, "32768 60999")
		err := open(conntest.Loopback())
		require.ErrorContains(t, err, "ip_local_port_range")
		require.NotErrorIs(t, err, conn.ErrNoDevice)
	})

	// No interface has these addresses, and only RoCE's packets have a route to them.
	t.Run("RouteOnlyForUDP", func(t *testing.T) {
		lab.Host.Run(t, "ip route add local 198.51.100.0/24 dev lo && ip rule add pref 100 lookup local && "+
			"ip rule del pref 0 && ip rule add pref 1 ipproto udp dport 4791 lookup local && "+
			"ip rule add pref 2 to 198.51.100.0/24 unreachable")
		requireStream(t, between(netip.MustParseAddr("198.51.100.1"), netip.MustParseAddr("198.51.100.2")))
	})

	t.Run("FlowLabelNeedsALease", func(t *testing.T) {
		addrs := addAddrs(t, "fd00::1", "fd00::2")
		leaseExclusively(t, addrs[1], 0x777)
		p := labelling{software(roce.Config{}), 0x12345}
		client, _ := conformance.Connect(t, conformance.Setup{Client: p, Server: p, Local: addrs[0], ListenAddr: addrs[1]})
		client.Do(verbs.SendWR{Op: verbs.OpFlush})
		require.Contains(t, lab.Host.Run(t, "cat /proc/net/ip6_flowlabel"), "12345")
	})

	t.Run("NoNetlink", func(t *testing.T) { // This cannot be undone, so it comes last.
		addrs := addAddrs(t, "192.0.2.1", "192.0.2.2", "fe80::1", "fe80::2")
		lab.DenyNetlink(t)
		requireStream(t, between(addrs[0], addrs[1]))
		requireStream(t, between(addrs[2].WithZone("near"), addrs[3].WithZone("near")))
	})
}

// leaseExclusively does what makes Linux want a lease for every flow label.
func leaseExclusively(t *testing.T, to netip.Addr, label uint32) {
	const manager, exclusive, create = 32, 1, 1
	fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_DGRAM, 0)
	require.NoError(t, err)
	t.Cleanup(func() { unix.Close(fd) })
	request := binary.BigEndian.AppendUint32(to.AsSlice(), label)
	request = binary.NativeEndian.AppendUint16(append(request, 0, exclusive), create)
	request = append(request, make([]byte, 8)...)
	require.NoError(t, unix.SetsockoptString(fd, unix.IPPROTO_IPV6, manager, string(request)))
}

// A labelling provider dials with a flow label.
type labelling struct {
	verbs.Provider
	label uint32
}

func (l labelling) NewQP(ctx context.Context, path provider.Path, cfg verbs.QPConfig) (verbs.ActiveQP, error) {
	path.FlowLabel = l.label
	return l.Provider.NewQP(ctx, path, cfg)
}
