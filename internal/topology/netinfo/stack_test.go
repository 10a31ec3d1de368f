package netinfo

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaconn/rdmaconn/qos"
)

func TestBeneath(t *testing.T) {
	ls := links{
		{index: 1, name: "lo", loopback: true},
		{index: 2, name: "eth0", kind: "device", master: 5, up: true},
		{index: 3, name: "eth1", kind: "device", master: 5, up: true},
		{index: 4, name: "eth2", kind: "device", master: 5},
		{index: 5, name: "bond0", kind: "bond", up: true},
		{index: 6, name: "bond0.7", kind: "vlan", vlan: 7, parent: 5, master: 7, up: true},
		{index: 7, name: "br0", kind: "bridge"},
		{index: 8, name: "veth0", kind: "veth", parent: 2, master: 7, up: true},
		{index: 9, name: "mac0", kind: "macvlan", parent: 3},
		{index: 10, name: "wg0", kind: "wireguard"},
		{index: 11, name: "bond1", kind: "bond"},
		{index: 12, name: "loop", kind: "vlan", parent: 13},
		{index: 13, name: "pool", kind: "vlan", parent: 12},
	}
	for _, l := range ls {
		l.parentNamespace = -1
	}
	ls = append(ls, &link{index: 14, name: "net1", kind: "macvlan", parent: 3})
	cards := map[string]hardware{
		"eth0": {adapter: "a", rate: 100 * qos.Gbps}, "eth1": {adapter: "a", rate: 25 * qos.Gbps}, "eth2": {adapter: "b", rate: qos.Gbps},
	}
	bond := underlay{ports: []string{"eth0", "eth1", "eth2"}, adapters: []string{"a", "b"}, rate: 25 * qos.Gbps}
	tagged := bond
	tagged.vlan = 7
	for name, want := range map[string]underlay{
		"bond0": bond, "bond0.7": tagged, "br0": tagged,
		"mac0":  {ports: []string{"eth1"}, adapters: []string{"a"}, rate: 25 * qos.Gbps},
		"veth0": {ports: []string{"veth0"}},
		"net1":  {ports: []string{"link 3 of namespace 0"}},
		"lo":    {incomplete: true}, "wg0": {incomplete: true}, "bond1": {incomplete: true}, "loop": {incomplete: true},
	} {
		got := ls.beneath(ls.find(func(l *link) bool { return l.name == name }), func(l *link) hardware { return cards[l.name] })
		got.notes, got.rates = nil, nil
		assert.Equal(t, want, got, name)
		assert.Len(t, got.components(), len(want.ports)+len(want.adapters), name)
	}
}

func TestHasForeignParent(t *testing.T) {
	ls := links{
		{index: 1, name: "eth0", kind: "device", parentNamespace: -1},
		{index: 2, name: "mac0", kind: "macvlan", parent: 1, parentNamespace: -1},
		{index: 3, name: "veth0", kind: "veth", parent: 1},
		{index: 4, name: "net1", kind: "macvlan", parent: 1, master: 5},
		{index: 5, name: "bond0", kind: "bond", parentNamespace: -1},
		{index: 6, name: "bond0.7", kind: "vlan", parent: 5, parentNamespace: -1},
	}
	var foreign []string
	for _, l := range ls {
		if ls.hasForeignParent(l, maxNesting) {
			foreign = append(foreign, l.name)
		}
	}
	assert.Equal(t, []string{"net1", "bond0", "bond0.7"}, foreign)
}
