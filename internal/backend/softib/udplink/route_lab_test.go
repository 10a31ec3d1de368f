//go:build lab && linux

package udplink

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestLabServiceLevelFollowsTheVLAN(t *testing.T) {
	if !lab.InGuest(t, 1) {
		return
	}
	guest := lab.Guest(t, 1)
	guest.Run(t, "ip link add link %s name tagged type vlan id 77 egress-qos-map 0:1 2:2 4:3", lab.SIW.Interface())
	defer guest.Run(t, "ip link del tagged")
	p := &port{addr: guest.Addr(lab.SIW)} // rxe has the UDP port, and Resolve needs no socket.
	for dscp, want := range map[int]uint8{0: 1, 10: 2, 46: 3, 20: 0} {
		class, err := qos.NewClass(dscp, 0)
		require.NoError(t, err)
		path := provider.Path{Remote: netip.AddrPortFrom(lab.Host.Addr(lab.SIW), 1), Interface: "tagged"}
		route, err := p.Resolve(t.Context(), path, class)
		require.NoError(t, err)
		require.Equal(t, want, route.ServiceLevel, "DSCP %d", dscp)
	}
}

// Two paths may have the same addresses and differ in their interface.
func TestLabEachRouteKeepsItsInterface(t *testing.T) {
	if !lab.Isolate(t) {
		return
	}
	const script = `for l in usual other; do
		ip link add $l type veth peer name $l-far
		sysctl -qw net.ipv6.conf.$l.disable_ipv6=1
		ip link set $l up
		ip link set $l-far up
		ip neigh add 10.9.0.9 lladdr 02:00:00:00:00:09 dev $l
	done
	ip address add 10.9.0.1/24 dev usual
	ip address add 10.9.0.2/24 dev other`
	lab.Host.Run(t, "%s", script)
	local, remote := netip.MustParseAddr("10.9.0.2"), netip.MustParseAddrPort("10.9.0.9:1")
	p, err := Network{}.Open(local)
	require.NoError(t, err)
	defer p.Close()

	var routes []softib.Route
	for _, name := range []string{"other", "usual"} {
		route, err := p.Resolve(t.Context(), provider.Path{Local: local, Remote: remote, Interface: name}, qos.DefaultClass)
		require.NoError(t, err)
		routes = append(routes, route)
	}
	for _, route := range routes {
		require.NoError(t, p.Send(route, [][]byte{make([]byte, 64)}))
	}
	sent := lab.Host.Run(t, `awk '$1 == "other:" || $1 == "usual:" {print $1, $11}' /proc/net/dev | sort`)
	require.Equal(t, "other: 1\nusual: 1\n", sent)
}
