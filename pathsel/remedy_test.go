package pathsel_test

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestRemediesAreListedOnceForEachHost(t *testing.T) {
	paths := []provider.Path{rail("a", "x", us, qos.Gbps), rail("b", "y", us, qos.Gbps, part(qos.Remote, qos.Port, "x"))}
	paths[1].Local, paths[1].Remote = netip.MustParseAddr("10.0.0.3"), netip.MustParseAddrPort("10.0.0.4:7471")
	paths[0].Remedies = []provider.Remedy{{Side: qos.Remote, Command: "one"}, {Side: qos.Local, Command: "two"}}
	paths[1].Remedies = []provider.Remedy{{Side: qos.Remote, Command: "one"}, {Side: qos.Remote, Command: "three"}}
	_, err := pathsel.Select(paths, parse(t, "survive=port"))
	assert.ErrorContains(t, err,
		"\n\ton this host, run as root:\n\t\ttwo\n\ton the peer (10.0.0.2), run as root:\n\t\tone\n\t\tthree")

	for _, text := range []string{"mtu>=4096", "survive=port mtu>=4096", "survive=switch", "bw>=3Gbps"} {
		_, err = pathsel.Select(paths, parse(t, text))
		require.Error(t, err)
		assert.NotContains(t, err.Error(), "as root", "they would not help")
	}
	paths[1].Local = paths[0].Local
	_, err = pathsel.Select(paths, parse(t, "survive=port"))
	require.Error(t, err)
	assert.NotContains(t, err.Error(), "as root", "this host has one address")
}

func TestAPreferenceIsNotBlamedForACut(t *testing.T) {
	inWorld(t, rails(1), conn.ListenConfig{}, func(t *testing.T, w *world) {
		w.b.Port(0).Link().Cut()
		d := w.dialer(pathsel.Require(parse(t, "prefer-survive=port")))
		_, err := d.Dial("rdma", w.address)
		require.ErrorIs(t, err, conn.ErrUnreachable)
		assert.ErrorContains(t, err, "the peer is unreachable on every path")
		assert.NotContains(t, err.Error(), "prefer-survive")
	})
}
