package pathsel_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestSelectSaysWhyNot(t *testing.T) {
	paths := []provider.Path{rail("a", "x", 31*us, 100*qos.Gbps), rail("b", "y", 10*us, 10*qos.Gbps), {}, rail("d", "w", us, qos.Tbps)}
	paths[2] = provider.Path{Device: "c", Local: paths[0].Local, Remote: paths[0].Remote}
	paths[3].Reachable.Source, paths[3].Err = qos.Measured, errors.New("no answer within 1s")
	_, err := pathsel.Select(paths, parse(t, "latency<=20us bw>=25G mtu>=2048"))
	const ends = " 10.0.0.1 -> 10.0.0.2:7471: "
	require.EqualError(t, err, "no path meets max-latency=20us min-bandwidth=25Gbps min-mtu=2048"+
		"\n\ta-x"+ends+"MaxLatency: 31µs (reported) is 11µs over 20µs; MinMTU: 1024 (reported) is 1024 bytes under 2048"+
		"\n\tb-y"+ends+"MinBandwidth: 10Gbps (reported) is 15Gbps under 25Gbps; MinMTU: 1024 (reported) is 1024 bytes under 2048"+
		"\n\tc"+ends+"MaxLatency: the latency is unknown; it takes a listener of this library, or a configured figure; "+
		"MinBandwidth: the bandwidth is unknown; measure or configure it; MinMTU: the MTU is unknown"+
		"\n\td-w"+ends+"Reachable: no answer within 1s")

	leaf := part(qos.Fabric, qos.Switch, "leaf1")
	gateway := func(name string) qos.Component { return part(qos.Local, qos.Switch, name) }
	power := func(side qos.Side, name string) qos.Component {
		return qos.Component{Kind: "power", Side: side, Name: name, Source: qos.Configured}
	}
	pair := func(first, second qos.Component) []provider.Path {
		return []provider.Path{rail("a", "x", us, qos.Gbps, first), rail("b", "y", us, qos.Gbps, second)}
	}
	twoHosts, oneClass := pair(leaf, leaf), pair(leaf, leaf)[:1]
	twoHosts[0].Listener, twoHosts[1].Listener = 1, 2
	oneClass[0].InfiniBand = &provider.InfiniBandPath{}
	for _, c := range []struct {
		paths      []provider.Path
		need, want string
	}{
		{nil, "", "no path to choose from"},
		{pair(leaf, leaf), "survive=switch", `every acceptable path depends on switch "leaf1"`},
		{pair(leaf, leaf)[:1], "survive=port", `only one path is acceptable, and it depends on local port "a", remote port "x"`},
		{pair(leaf, leaf), "survive=device", "its local device and remote device are unknown"},
		{pair(leaf, leaf), "survive=rack", "its rack is unknown"},
		{pair(gateway("g1"), gateway("g2")), "survive=switch", "its switch is unknown"},
		{pair(power(qos.Local, "a"), power(qos.Remote, "b")), "survive=power", "its remote power is unknown"},
		{pair(leaf, leaf), "bw>=3G", `add up to at most 2Gbps, limited by local port "a", local port "b"`},
		{pair(leaf, leaf), "bw>=2G survive=port", `add up to at most 1Gbps after a failure of local port "a"`},
		{twoHosts, "survive=port", "another listener"},
		{oneClass, "class=bulk", "found for QoS class 0, not 2"},
	} {
		_, err := pathsel.Select(c.paths, parse(t, c.need))
		var noPath *pathsel.NoPathError
		require.ErrorAs(t, err, &noPath, c.need)
		assert.ErrorContains(t, err, c.want)
	}
}
