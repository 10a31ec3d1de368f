//go:build lab && linux

package udplink

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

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
