package netinfo

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/rdmaconn/rdmaconn/qos"
)

// hardware is what a driver says about its interface.
type hardware struct {
	// port names the physical port if that is not the interface itself, as for a
	// virtual function.
	port string
	// adapter names the card, or is empty if there is none or it is unknown.
	adapter string
	rate    qos.Rate
}

type inspector func(*link) hardware

// A base is the hardware beneath an interface.
type base struct {
	ports, adapters []string
	vlan            int
	// rate is what one flow can get, or zero if that is unknown.
	rate  qos.Rate
	notes []string
	// hidden means that some of the traffic leaves by a port that is not known.
	hidden bool
}

func (b *base) add(other base) {
	b.ports = union(b.ports, other.ports)
	b.adapters = union(b.adapters, other.adapters)
	b.notes = union(b.notes, other.notes)
	b.vlan = cmp.Or(b.vlan, other.vlan)
	b.hidden = b.hidden || other.hidden
}

func union(a, b []string) []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))
}

// components lists nothing if the list would be incomplete, since two paths
// would then look disjoint that may not be.
func (b base) components() []qos.Component {
	if b.hidden {
		return nil
	}
	var cs []qos.Component
	for _, name := range b.ports {
		cs = append(cs, qos.Component{Kind: qos.Port, Side: qos.Local, Name: name, Source: qos.Reported})
	}
	for _, name := range b.adapters {
		cs = append(cs, qos.Component{Kind: qos.Device, Side: qos.Local, Name: name, Source: qos.Reported})
	}
	return cs
}

// maxStack is above the kernel's limit on how deep links nest.
const maxStack = 16

// beneath resolves an interface to its physical ports.
func (ls links) beneath(l *link, inspect inspector) base { return ls.descend(l, inspect, maxStack) }

func (ls links) descend(l *link, inspect inspector, depth int) base {
	if l.loopback || depth == 0 {
		return base{hidden: true}
	}
	switch l.kind {
	case "vlan", "macvlan", "macvtap", "ipvlan", "ipvtap", "macsec", "ipoib":
		if l.parent != 0 && (l.parent != l.index || l.parentNamespace >= 0) {
			b := ls.parentOf(l, inspect, depth)
			b.vlan = cmp.Or(l.vlan, b.vlan)
			return b
		}
	case "bond", "team", "bridge":
		return ls.membersOf(l, inspect, depth)
	case "veth", "tuntap", "netkit":
		// These stand for a cable, but the speed that they report is made up.
		return base{ports: []string{l.name}, notes: []string{l.name + " is virtual: its speed and what carries it are unknown"}}
	case "device", "dsa", "":
	default:
		return base{hidden: true, notes: []string{fmt.Sprintf("the port beneath %s (%s) is unknown", l.name, l.kind)}}
	}
	hw := inspect(l)
	b := base{ports: []string{cmp.Or(hw.port, l.name)}, rate: hw.rate}
	if hw.adapter != "" {
		b.adapters = []string{hw.adapter}
	}
	return b
}

func (ls links) parentOf(l *link, inspect inspector, depth int) base {
	if parent := ls.byIndex(l.parent); parent != nil && l.parentNamespace < 0 {
		return ls.descend(parent, inspect, depth-1)
	}
	return base{
		ports: []string{fmt.Sprintf("link %d of namespace %d", l.parent, l.parentNamespace)},
		rate:  inspect(l).rate,
		notes: []string{"the port beneath " + l.name + " is in another network namespace"},
	}
}

// membersOf resolves a bond or a bridge. A flow may use any member, and only
// one at a time, so it depends on all of them and has the speed of the slowest.
func (ls links) membersOf(l *link, inspect inspector, depth int) base {
	var all, physical base
	slowest := func(b *base, member base, up bool) {
		b.add(member)
		if up && member.rate > 0 && (b.rate == 0 || member.rate < b.rate) {
			b.rate = member.rate
		}
	}
	for _, m := range ls {
		if m.master != l.index {
			continue
		}
		member := ls.descend(m, inspect, depth-1)
		slowest(&all, member, m.up)
		if len(member.adapters) > 0 || member.hidden {
			slowest(&physical, member, m.up)
		}
	}
	switch {
	case l.kind == "bridge" && len(physical.ports) > 0:
		return physical // the other members lead to containers and guests
	case len(all.ports) == 0:
		all.hidden = true
	}
	return all
}
