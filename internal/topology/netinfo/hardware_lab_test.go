//go:build lab && linux

package netinfo

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaconn/rdmaconn/internal/test/lab"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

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

	paths, _ := listPaths(t, to("10.5.0.2"))
	assert.Equal(t, &provider.EthernetPath{VLAN: 5, Ports: []string{"rail1"}}, paths[0].Ethernet)
	assert.Equal(t, []qos.Component{{Kind: qos.Port, Name: "rail1", Source: qos.Reported}, slot("rail1")}, paths[0].Components)
	paths, _ = listPaths(t, to("10.6.0.2"))
	assert.Equal(t, []string{"rail1", "rail2"}, paths[0].Ethernet.Ports)
	assert.Subset(t, paths[0].Components, []qos.Component{slot("rail1"), slot("rail2")})

	// The guest's ports have no speed, but a veth claims one, and sysfs knows it.
	guest.Run(t, "ip link add speedy up type veth")
	defer guest.Run(t, "ip link del speedy")
	want := strings.TrimSpace(guest.Run(t, "cat /sys/class/net/speedy/speed"))
	assert.Equal(t, want, fmt.Sprint(int64(inspect(&link{name: "speedy"}).rate/qos.Mbps)))
	assert.Zero(t, inspect(&link{name: "rail1"}).rate)
}
