//go:build lab && linux

package netinfo

import (
	"net"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestLabRoutes(t *testing.T) {
	sh, inside := inNamespace(t)
	if !inside {
		return
	}
	sh(`ip addr add 10.1.0.5/24 dev va
		ip route add 10.9.0.0/24 via 10.2.0.254 metric 1; ip route add 10.9.0.0/24 via 10.1.0.254 metric 2 mtu 1300
		ip route add fd77:9::/64 via fd77:2::fe metric 1; ip route add fd77:9::/64 via fd77:1::fe metric 2
		ip rule add from 10.3.0.1 table 3; ip route add 10.8.0.0/24 via 10.3.0.254 table 3`)

	paths, lines := listPaths(t, to("10.9.0.9"))
	assert.Equal(t, []string{
		"10.2.0.1 vb via 10.2.0.254 mtu 1500", "10.1.0.1 va via 10.1.0.254 mtu 1300", "10.1.0.5 va via 10.1.0.254 mtu 1300",
	}, lines)
	assert.Contains(t, paths[0].Components, qos.Component{Kind: qos.Switch, Name: "gateway 10.2.0.254", Source: qos.Reported})
	assert.False(t, paths[0].Bandwidth.Known(), "a veth's speed means nothing")
	_, lines = listPaths(t, to("fd77:9::9"))
	assert.Equal(t, []string{"fd77:2::1 vb via fd77:2::fe mtu 1500", "fd77:1::1 va via fd77:1::fe mtu 1500"}, lines)
	_, lines = listPaths(t, to("10.8.0.9"))
	assert.Equal(t, []string{"10.3.0.1 vc via 10.3.0.254 mtu 1500"}, lines, "only a rule for the source leads there")
	_, lines = listPaths(t, to("10.3.0.1"))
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
				err = Pin(fd, path)
				if err == nil {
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
	now, _ := listPaths(t, to("10.9.0.9"))
	assert.Equal(t, qos.Figure[bool]{Source: qos.Reported}, now[0].Reachable)
	_, err = pinned(paths[2])
	require.ErrorIs(t, err, verbs.ErrStalePath)
}
