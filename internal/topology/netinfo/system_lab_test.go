//go:build lab && linux

package netinfo

import (
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// isolateWithLink moves the test to a namespace that has the interface va.
func isolateWithLink(t *testing.T) bool {
	t.Parallel()
	if !lab.Isolate(t) {
		return false
	}
	lab.Host.Run(t, `set -e; ip link add va mtu 1400 type veth peer name far; ip link set va up; ip link set far up
		ip addr add 10.1.0.1/24 dev va; ip addr add 10.2.0.1/16 dev va label va:1; ip addr add fd77::1/64 dev va nodad
		until ip link show va | grep -q 'state UP'; do sleep 0.01; done`)
	return true
}

func TestLabLinkWithAHugeMessage(t *testing.T) {
	if !isolateWithLink(t) {
		return
	}
	// As many alternative names as Linux allows make a message of over 64 KiB, as 222 virtual functions do.
	lab.Host.Run(t, `for i in {1..495}; do printf 'link property add dev va altname %%0127d\n' $i; done | ip -batch -`)
	require.NoError(t, NetlinkError())

	changes := make(chan verbs.Change, 64)
	stop, err := Watch(func(c verbs.Change) { changes <- c })
	require.NoError(t, err)
	defer stop()
	_, lines := listPaths(t, to("fd77::2"))
	assert.Equal(t, []string{"fd77::1 va via invalid IP mtu 1400"}, lines)

	lab.Host.Run(t, "ip link set va mtu 1300")
	awaitChange(t, changes, func(c verbs.Change) bool { return c.Kind == verbs.LinkChanged })
	mtu, err := LinkMTU("va")
	require.NoError(t, err)
	assert.Equal(t, 1300, mtu)
}

func awaitChange(t *testing.T, changes <-chan verbs.Change, match func(verbs.Change) bool) {
	t.Helper()
	for expired := time.After(lab.Patience); ; {
		select {
		case c := <-changes:
			if match(c) {
				return
			}
		case <-expired:
			t.Fatal("the change was not reported")
		}
	}
}

func TestLabWithoutNetlink(t *testing.T) {
	if !isolateWithLink(t) {
		return
	}
	lab.Host.Run(t, `for i in {1..100}; do echo addr add 10.9.$i.1/24 dev far; done | ip -batch -`)
	lab.Host.Run(t, "ip addr add fe80::1/64 dev va nodad")
	changer := lab.Host.Start(t, "read -r; ip addr add 10.3.0.1/24 dev va")
	lab.DenyNetlink(t)
	require.ErrorIs(t, NetlinkError(), syscall.EAFNOSUPPORT)

	ls, err := readLinks()
	require.NoError(t, err)
	va := ls.holding(netip.MustParseAddr("10.2.0.1"))
	require.NotNil(t, va)
	assert.Equal(t, "va", va.name)
	assert.True(t, va.up)
	assert.Contains(t, va.addrs, netip.MustParsePrefix("10.2.0.1/16"))
	assert.NotNil(t, ls.holding(netip.MustParseAddr("10.9.100.1")))

	paths, lines := listPaths(t, to("fd77::2"))
	assert.Equal(t, []string{"fd77::1 va via invalid IP mtu 1400"}, lines)
	assert.Empty(t, paths[0].Components)
	assert.Equal(t, []string{"the port beneath va is unknown without Linux's netlink"}, paths[0].Notes)
	path, err := Route(nil, to("10.2.7.7"))
	require.NoError(t, err)
	assert.Equal(t, "10.2.0.1 va", path.Local.String()+" "+path.Interface)
	detour, err := Detour(path)
	require.NoError(t, err)
	assert.False(t, detour)
	path, err = Route(nil, verbs.Query{Local: netip.MustParseAddr("fe80::1%va"), Remote: to("fe80::2%va").Remote})
	require.NoError(t, err)
	assert.Equal(t, "fe80::1%va", path.Local.String())
	_, err = Route(nil, to("10.77.0.1"))
	require.ErrorIs(t, err, verbs.ErrUnreachable)

	changes := make(chan verbs.Change, 64)
	stop, err := Watch(func(c verbs.Change) { changes <- c })
	require.NoError(t, err)
	defer stop()
	changer.Send("go")
	awaitChange(t, changes, func(c verbs.Change) bool { return c.Addr == netip.MustParseAddr("10.3.0.1") })
}

func TestLabWithoutDescriptors(t *testing.T) {
	if !isolateWithLink(t) {
		return
	}
	local := netip.MustParseAddr("10.1.0.1")
	path, err := Route(nil, to("10.1.0.2"))
	require.NoError(t, err)
	queries := map[string]func() error{
		"Route":       func() error { _, err := Route(nil, to("10.1.0.2")); return err },
		"Paths":       func() error { _, err := Paths(nil, to("10.1.0.2")); return err },
		"Devices":     func() error { _, err := Devices(); return err },
		"InterfaceOf": func() error { _, err := InterfaceOf(local); return err },
		"LinkMTU":     func() error { _, err := LinkMTU("va"); return err },
		"Components":  func() error { _, err := Components(local); return err },
		"Detour":      func() error { _, err := Detour(path); return err },
	}
	for name, query := range queries {
		clearCaches()
		restore := lab.LeaveDescriptors(t, 0)
		err := query()
		restore()
		require.ErrorIs(t, err, syscall.EMFILE, name)
		for _, verdict := range []error{verbs.ErrUnreachable, verbs.ErrNoDevice, verbs.ErrStalePath} {
			require.NotErrorIs(t, err, verdict, name)
		}
		require.NoError(t, query(), "%s remembered its failure", name)
	}

	lab.LeaveDescriptors(t, 0)
	assert.Empty(t, links{}.beneath(&link{name: "va", kind: "device"}, inspect).components())
}

// A route of the type local makes a whole prefix this host's, with no address on a link.
func TestLabAddressesOfALocalRoute(t *testing.T) {
	if !isolateWithLink(t) {
		return
	}
	lab.Host.Run(t, "ip route add local 10.50.0.0/16 dev lo")
	l, err := net.Listen("tcp", "10.50.1.2:7471")
	require.NoError(t, err)
	defer l.Close()
	control, err := net.Dial("tcp", l.Addr().String())
	require.NoError(t, err)
	defer control.Close()

	path, err := Route(nil, to("10.50.1.2"))
	require.NoError(t, err)
	assert.Equal(t, control.LocalAddr().(*net.TCPAddr).AddrPort().Addr(), path.Local)
	assert.Equal(t, "lo", path.Interface)
	_, err = InterfaceOf(netip.MustParseAddr("10.1.0.2"))
	require.ErrorIs(t, err, verbs.ErrNoDevice)
}
