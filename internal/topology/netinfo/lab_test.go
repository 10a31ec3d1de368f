//go:build lab && linux

package netinfo

import (
	"fmt"
	"net"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

func to(addr string) verbs.Query {
	return verbs.Query{Remote: netip.AddrPortFrom(netip.MustParseAddr(addr), 7471)}
}

func listed(t *testing.T, q verbs.Query) ([]provider.Path, []string) {
	t.Helper()
	dropCaches()
	paths, err := Paths(nil, q)
	require.NoError(t, err)
	var lines []string
	for _, p := range paths {
		lines = append(lines, fmt.Sprint(p.Local, " ", p.Interface, " via ", p.Ethernet.Gateway, " mtu ", p.MTU.Value))
	}
	return paths, lines
}

// inNamespace moves the test into a namespace of its own, and returns a shell there.
func inNamespace(t *testing.T) (sh func(string), inside bool) {
	if lab.Role() == "" {
		lab.Namespace(t).Spawn(t, "inside").Wait()
		return nil, false
	}
	sh = func(line string) {
		t.Helper()
		out, err := exec.CommandContext(t.Context(), "bash", "-ec", line).CombinedOutput()
		require.NoError(t, err, "%s: %s", line, out)
	}
	sh(`for n in va vb vc; do ip link add $n mtu 1500 type veth peer name ${n}far; ip link set $n up; ip link set ${n}far up; done
		ip addr add 10.1.0.1/24 dev va; ip addr add 10.2.0.1/24 dev vb; ip addr add 10.3.0.1/24 dev vc
		for n in 1:va 2:vb 3:vc; do ip addr add fd77:${n%:*}::1/64 dev ${n#*:} nodad; done`)
	return sh, true
}

func TestLabRoutes(t *testing.T) {
	sh, inside := inNamespace(t)
	if !inside {
		return
	}
	sh(`ip addr add 10.1.0.5/24 dev va
		ip route add 10.9.0.0/24 via 10.2.0.254 metric 1; ip route add 10.9.0.0/24 via 10.1.0.254 metric 2 mtu 1300
		ip route add fd77:9::/64 via fd77:2::fe metric 1; ip route add fd77:9::/64 via fd77:1::fe metric 2
		ip rule add from 10.3.0.1 table 3; ip route add 10.8.0.0/24 via 10.3.0.254 table 3`)

	paths, lines := listed(t, to("10.9.0.9"))
	assert.Equal(t, []string{
		"10.2.0.1 vb via 10.2.0.254 mtu 1500", "10.1.0.1 va via 10.1.0.254 mtu 1300", "10.1.0.5 va via 10.1.0.254 mtu 1300",
	}, lines)
	assert.Contains(t, paths[0].Components, qos.Component{Kind: qos.Switch, Name: "gateway 10.2.0.254", Source: qos.Reported})
	assert.False(t, paths[0].Bandwidth.Known(), "a veth's speed means nothing")
	_, lines = listed(t, to("fd77:9::9"))
	assert.Equal(t, []string{"fd77:2::1 vb via fd77:2::fe mtu 1500", "fd77:1::1 va via fd77:1::fe mtu 1500"}, lines)
	_, lines = listed(t, to("10.8.0.9"))
	assert.Equal(t, []string{"10.3.0.1 vc via 10.3.0.254 mtu 1500"}, lines, "only a rule for the source leads there")
	_, lines = listed(t, to("10.3.0.1"))
	assert.Equal(t, []string{"10.3.0.1 vc via invalid IP mtu 1500"}, lines)
	_, err := Route(nil, to("10.8.0.9"))
	require.ErrorIs(t, err, verbs.ErrUnreachable)
	_, err = Paths(nil, to("10.1.0.255"))
	require.ErrorIs(t, err, verbs.ErrUnreachable)

	sh("ip addr add fe80::77/64 dev vc nodad")
	scoped, err := Route(nil, to("fe80::99%vc"))
	require.NoError(t, err)
	assert.Equal(t, []string{"vc", "vc"}, []string{scoped.Interface, scoped.Local.Zone()})

	pinned := func(path provider.Path) (device string, err error) {
		d := net.Dialer{Control: func(_, _ string, raw syscall.RawConn) error {
			return raw.Control(func(fd uintptr) {
				if err = Pin(fd, path); err == nil {
					device, err = unix.GetsockoptString(int(fd), unix.SOL_SOCKET, unix.SO_BINDTODEVICE)
				}
			})
		}}
		c, dialErr := d.Dial("udp", path.Remote.String())
		require.NoError(t, dialErr)
		c.Close()
		return device, err
	}
	for i, want := range []string{"", "va"} {
		device, err := pinned(paths[i])
		require.NoError(t, err)
		assert.Equal(t, want, device)
	}
	sh("ip addr del 10.1.0.5/24 dev va; ip link set vbfar down")
	now, _ := listed(t, to("10.9.0.9"))
	assert.Equal(t, qos.Figure[bool]{Source: qos.Reported}, now[0].Reachable)
	_, err = pinned(paths[2])
	require.ErrorIs(t, err, verbs.ErrStalePath)
}

func TestLabWatch(t *testing.T) {
	sh, inside := inNamespace(t)
	if !inside {
		return
	}
	var (
		mu   sync.Mutex
		seen []verbs.Change
		hold sync.Mutex
	)
	stop, err := Watch(func(c verbs.Change) {
		hold.Lock()
		defer hold.Unlock()
		mu.Lock()
		defer mu.Unlock()
		seen = append(seen, c)
	})
	require.NoError(t, err)
	defer stop()
	expect := func(line string, want verbs.Change) (others []verbs.Change) {
		t.Helper()
		sh(line)
		require.Eventually(t, func() bool {
			mu.Lock()
			defer mu.Unlock()
			i := slices.Index(seen, want)
			if i >= 0 {
				others, seen = seen[:i], seen[i+1:]
			}
			return i >= 0
		}, lab.Patience, time.Millisecond, line)
		return others
	}
	peer := netip.MustParseAddr("10.1.0.2")
	via := func() string {
		path, err := Route(nil, to(peer.String()))
		require.NoError(t, err)
		return path.Interface
	}
	assert.Equal(t, "va", via())
	expect("ip route add 10.1.0.2 dev vb; ip addr add 10.7.0.1/24 dev vc",
		verbs.Change{Kind: verbs.AddressChanged, Interface: "vc", Addr: netip.MustParseAddr("10.7.0.1")})
	assert.Equal(t, "vb", via(), "the cached route is dropped")

	moved := verbs.Change{Kind: verbs.NeighbourChanged, Interface: "vb", Addr: peer}
	expect("ip neigh add 10.1.0.2 lladdr 2:0:0:0:0:1 dev vb; ip neigh change 10.1.0.2 lladdr 2:0:0:0:0:2 dev vb", moved)
	others := expect("ip neigh del 10.1.0.2 dev vb; ip link set vcfar down", verbs.Change{Kind: verbs.LinkChanged, Interface: "vc", Down: true})
	assert.False(t, slices.ContainsFunc(others, func(c verbs.Change) bool { return c.Addr == peer }), "finding and forgetting are no news")
	moved.Down = true
	expect("ip ntable change name arp_cache dev vb retrans 20; echo >/dev/udp/10.1.0.2/9", moved)
	expect("ip link del vc", verbs.Change{Kind: verbs.DeviceChanged, Interface: "vc", Down: true})

	hold.Lock()
	sh("for i in $(seq 0 9999); do echo route add 10.100.$((i/256)).$((i%256)) dev va; done | ip -batch -")
	hold.Unlock()
	expect("true", verbs.Change{Kind: verbs.DeviceChanged})
	expect("ip link set va down", verbs.Change{Kind: verbs.LinkChanged, Interface: "va", Down: true})
}

func TestLabHardware(t *testing.T) {
	if !lab.InGuest(t, 1) {
		return
	}
	guest := lab.Guest(t, 1)
	t.Cleanup(func() { guest.Run(t, "for l in mac5 bond6 tag6 tag7 tag5; do ip link del $l; done") })
	guest.Run(t, `set -e; modprobe -a 8021q macvlan; modprobe bonding max_bonds=0
		ip link add tag5 link rail1 up type vlan id 5; ip link add mac5 link tag5 up type macvlan
		ip link add tag6 link rail1 type vlan id 6; ip link add tag7 link rail2 type vlan id 6
		ip link add bond6 type bond mode active-backup; ip link set tag6 master bond6; ip link set tag7 master bond6
		ip link set bond6 up; ip addr add 10.5.0.1/24 dev mac5; ip addr add 10.6.0.1/24 dev bond6`)
	slot := func(name string) qos.Component {
		address := guest.Run(t, "basename $(realpath /sys/class/net/%s/device/..)", name)
		address, _, _ = strings.Cut(address, ".")
		return qos.Component{Kind: qos.Device, Name: "pci " + address, Source: qos.Reported}
	}

	paths, _ := listed(t, to("10.5.0.2"))
	assert.Equal(t, &provider.EthernetPath{VLAN: 5, Ports: []string{"rail1"}}, paths[0].Ethernet)
	assert.Equal(t, []qos.Component{{Kind: qos.Port, Name: "rail1", Source: qos.Reported}, slot("rail1")}, paths[0].Components)
	paths, _ = listed(t, to("10.6.0.2"))
	assert.Equal(t, []string{"rail1", "rail2"}, paths[0].Ethernet.Ports)
	assert.Subset(t, paths[0].Components, []qos.Component{slot("rail1"), slot("rail2")})

	// The guest's ports have no speed, but a veth claims one, and sysfs knows it.
	guest.Run(t, "ip link add speedy up type veth")
	defer guest.Run(t, "ip link del speedy")
	want := strings.TrimSpace(guest.Run(t, "cat /sys/class/net/speedy/speed"))
	assert.Equal(t, want, fmt.Sprint(int64(inspect(&link{name: "speedy"}).rate/qos.Mbps)))
	assert.Zero(t, inspect(&link{name: "rail1"}).rate)
}
