package netinfo

import (
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/topology/pci"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A twoPorts is a made-up host with 10.0.0.1/24 on eth1 and 10.0.0.2/24 on eth2.
type twoPorts struct {
	Host
	settings map[string]int
	// hasRules sends 10.0.0.2's packets for its subnet by eth2. All others leave by eth1.
	hasRules bool
}

func newTwoPorts() *twoPorts {
	h := &twoPorts{settings: make(map[string]int)}
	for i, name := range []string{"eth1", "eth2"} {
		h.links = append(h.links, &link{
			index: i + 1, name: name, kind: "device", up: true, parentNamespace: -1, linkAddr: net.HardwareAddr(name),
			addrs: []netip.Prefix{netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 0, 0, byte(i + 1)}), 24)},
		})
	}
	inspect := func(l *link) hardware {
		pcie := pci.Attachment{Rate: qos.Figure[qos.Rate]{Value: 63 * qos.Gbps}, Node: qos.NewNUMANode(l.index - 1)}
		return hardware{adapter: "card", rate: qos.Rate(l.index) * 25 * qos.Gbps, attachment: pcie}
	}
	h.beneath = func(l *link) underlay { return h.links.beneath(l, inspect) }
	h.setting = func(s sysctl) int { return h.settings[s.iface+"."+s.name] }
	h.nextHops = func(f flow) ([]hop, error) {
		second := h.links[1]
		onLink := second.isOnLink(f.to.Addr())
		if onLink && (f.via == 2 || (h.hasRules && second.holds(f.from.Addr()))) {
			return []hop{{link: 2}}, nil
		}
		return []hop{{link: 1}}, nil
	}
	return h
}

func secondAddress(steering verbs.Steering) EndQuery {
	return EndQuery{Local: netip.MustParseAddrPort("10.0.0.2:7471"), Peer: netip.MustParseAddrPort("10.0.0.9:0"), Steering: steering}
}

// crossed returns the ports of an end in each direction, as in "eth1 / eth1 eth2".
func crossed(end verbs.End) string {
	ports := make(map[bool][]string)
	for _, l := range end.Limits {
		if l.Component.Kind == qos.Port {
			ports[l.Return] = append(ports[l.Return], l.Component.Name)
		}
	}
	return strings.Join(ports[false], " ") + " / " + strings.Join(ports[true], " ")
}

func TestPortsThatARPCanLeadTo(t *testing.T) {
	const own, either = "eth2 / eth2", "eth2 / eth1 eth2"
	for _, tc := range []struct {
		settings map[string]int
		want     string
	}{
		{nil, either},
		{map[string]int{"all.arp_ignore": 1, "all.arp_announce": 2}, own},
		{map[string]int{"eth1.arp_ignore": 2, "eth1.arp_announce": 2}, own},
		{map[string]int{"eth2.arp_ignore": 1, "all.arp_announce": 2}, either},
		{map[string]int{"all.arp_ignore": 3, "eth1.arp_ignore": 1, "all.arp_announce": 2}, either},
		{map[string]int{"all.arp_ignore": 1}, either}, // the default route leaves by eth1
		{map[string]int{"all.arp_ignore": 1, "all.arp_announce": 1}, either},
		{map[string]int{"eth1.arp_filter": 1, "all.arp_announce": 2}, own},
		{map[string]int{"all.rp_filter": 1, "all.arp_announce": 2}, own},
		{map[string]int{"all.rp_filter": 1, "eth1.rp_filter": 2, "all.arp_announce": 2}, either},
	} {
		h := newTwoPorts()
		h.settings, h.hasRules = tc.settings, true
		end, err := h.End(secondAddress(verbs.SteerBound))
		require.NoError(t, err)
		assert.Equal(t, tc.want, crossed(end), tc.settings)
		if tc.want == either {
			assert.NotEmpty(t, end.Fixes, tc.settings)
		}
	}
}

func TestSteeringChoosesTheWayOut(t *testing.T) {
	h := newTwoPorts()
	h.settings = map[string]int{"all.arp_ignore": 1, "all.arp_announce": 2}
	for _, tc := range []struct {
		steering    verbs.Steering
		iface, want string
	}{
		{verbs.SteerBound, "", "eth1 / eth2"},
		{verbs.SteerBound, "eth2", "eth2 / eth2"},
		{verbs.SteerHinted, "eth2", "eth2 / eth2"},
		{verbs.SteerRoute, "eth2", "eth1 eth2 / eth2"},
		{verbs.SteerAddress, "", "eth2 / eth2"},
		{verbs.SteerSubnet, "", "eth2 / eth2"},
	} {
		q := secondAddress(tc.steering)
		q.Interface = tc.iface
		end, err := h.End(q)
		require.NoError(t, err)
		assert.Equal(t, tc.want, crossed(end), tc)
		assert.Equal(t, strings.HasPrefix(tc.want, "eth1"), len(end.Fixes) > 0, tc)
	}
}

func TestEndHasLimitsAndTheLabelsOfEachPort(t *testing.T) {
	h := newTwoPorts()
	q := secondAddress(verbs.SteerBound)
	q.Labels = []qos.Label{
		{Kind: qos.Switch, Name: "a", Interface: "eth1"},
		{Kind: "power", Name: "b", Prefix: netip.MustParsePrefix("10.0.0.1/32")},
		{Kind: qos.Switch, Name: "c", Interface: "eth3"},
	}
	end, err := h.End(q)
	require.NoError(t, err)
	var got []string
	for _, c := range end.Components {
		got = append(got, c.Name)
	}
	assert.Equal(t, []string{"eth1", "eth2", "card", "a", "b"}, got)
	var rates []qos.Rate
	for _, l := range end.Limits {
		rates = append(rates, l.Rate.Value/qos.Gbps)
	}
	assert.Equal(t, []qos.Rate{25, 63, 25, 50, 63}, rates)

	lower := h.beneath(h.links[0])
	assert.Equal(t, qos.NewNUMANode(0), lower.node)
	lower.add(h.beneath(h.links[1]))
	assert.False(t, lower.node.Known(), "a bond over two nodes is on neither")
}

func TestWhatCannotBeSeenIsUnknown(t *testing.T) {
	h := newTwoPorts()
	h.links[0].kind, h.links[0].noARP = "wireguard", true
	end, err := h.End(secondAddress(verbs.SteerBound))
	require.NoError(t, err)
	assert.Empty(t, end.Components, "replies leave by a tunnel")

	h.nextHops = func(flow) ([]hop, error) { return nil, syscall.EMFILE }
	_, err = h.End(secondAddress(verbs.SteerBound))
	require.ErrorIs(t, err, syscall.EMFILE)
}

func TestNoRouteIsAdvisedForANeighbourOfAnotherLink(t *testing.T) {
	h := newTwoPorts()
	h.links[0].addrs = append(h.links[0].addrs, netip.MustParsePrefix("10.5.0.1/24"))
	h.nextHops = func(f flow) ([]hop, error) {
		if f.via == 2 {
			return nil, nil
		}
		return []hop{{link: 1}}, nil
	}
	q := secondAddress(verbs.SteerBound)
	q.Peer = netip.MustParseAddrPort("10.5.0.9:0")
	end, err := h.End(q)
	require.NoError(t, err)
	require.NotEmpty(t, end.Fixes)
	assert.False(t, slices.ContainsFunc(end.Fixes, func(f verbs.Fix) bool { return f.Kind == verbs.FixRoute }), end.Fixes)
}

func TestHazards(t *testing.T) {
	h := newTwoPorts()
	hazards := h.Hazards()
	require.Len(t, hazards, 1)
	assert.Equal(t, []string{"eth1", "eth2"}, hazards[0].Interfaces)
	assert.True(t, slices.ContainsFunc(hazards[0].Fixes, func(f verbs.Fix) bool {
		return Command(f) == "ip rule add from 10.0.0.2 lookup 7402"
	}))

	// Two macvlans of one port have nothing to lose.
	for _, l := range h.links {
		l.kind, l.parent = "macvlan", 3
	}
	h.links = append(h.links, &link{index: 3, name: "eth3", kind: "device"})
	assert.Empty(t, h.Hazards())
}
