package netinfo

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/topology/pci"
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
	// attachment is that of the adapter.
	attachment pci.Attachment
	// err says why the port and the adapter could not be found out.
	err error
}

// An inspector asks a link's driver about its hardware. Tests supply their own.
type inspector func(*link) hardware

// An underlay is the hardware that carries the traffic of an interface.
type underlay struct {
	ports, adapters []string
	vlan            int
	// rate is what one flow can get, or zero if that is unknown.
	rate  qos.Rate
	notes []string
	// rates has the speed of each port and of each adapter's PCIe link, or zero.
	rates map[qos.Component]qos.Rate
	// node is the NUMA node of the adapters, if they are all on one.
	node qos.NUMANode
	// incomplete means that some of the traffic leaves by a port that is not known.
	incomplete bool
}

// add merges other into u, except for its rate.
func (u *underlay) add(other underlay) {
	if len(u.ports) == 0 {
		u.node = other.node
	} else if u.node != other.node {
		u.node = qos.NUMANode{}
	}
	rates := make(map[qos.Component]qos.Rate) // u may be a copy that shares its map
	maps.Copy(rates, u.rates)
	maps.Copy(rates, other.rates)
	u.rates = rates
	u.ports = union(u.ports, other.ports)
	u.adapters = union(u.adapters, other.adapters)
	u.notes = union(u.notes, other.notes)
	u.vlan = cmp.Or(u.vlan, other.vlan)
	u.incomplete = u.incomplete || other.incomplete
}

// addMember merges in a member of a bond or bridge. A member that is up limits u's rate.
func (u *underlay) addMember(member underlay, up bool) {
	u.add(member)
	if up && member.rate > 0 && (u.rate == 0 || member.rate < u.rate) {
		u.rate = member.rate
	}
}

// union returns the distinct strings of a and b, sorted.
func union(a, b []string) []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))
}

// components lists the ports and adapters. It returns nil if some are unknown,
// because two paths that share one could then look disjoint.
func (u underlay) components() []qos.Component {
	if u.incomplete {
		return nil
	}
	var cs []qos.Component
	for _, name := range u.ports {
		cs = append(cs, reported(qos.Port, name))
	}
	for _, name := range u.adapters {
		cs = append(cs, reported(qos.Device, name))
	}
	return cs
}

func reported(kind qos.Domains, name string) qos.Component {
	return qos.Component{Kind: kind, Side: qos.Local, Name: name, Source: qos.Reported}
}

// maxNesting is above the kernel's limit on how deep links nest.
const maxNesting = 16

// beneath resolves an interface to its physical ports.
func (ls links) beneath(l *link, inspect inspector) underlay {
	return ls.resolve(l, inspect, maxNesting)
}

// resolve is beneath, but gives up after depth more levels, in case links form a loop.
func (ls links) resolve(l *link, inspect inspector, depth int) underlay {
	if l.loopback || depth == 0 {
		return underlay{incomplete: true}
	}
	if l.isStacked() {
		u := ls.resolveParent(l, inspect, depth)
		u.vlan = cmp.Or(l.vlan, u.vlan)
		return u
	}
	switch l.kind {
	case "bond", "team", "bridge":
		return ls.resolveMembers(l, inspect, depth)
	case "veth", "tuntap", "netkit":
		// These count as ports, but the speed that they report is a made-up constant.
		note := l.name + " is virtual: its speed and what carries it are unknown"
		return underlay{ports: []string{l.name}, notes: []string{note}}
	case "device", "dsa", "ipoib", "": // a physical port
	case unknownKind:
		note := "the port beneath " + l.name + " is unknown without Linux's netlink"
		return underlay{incomplete: true, notes: []string{note}}
	default:
		note := fmt.Sprintf("the port beneath %s (%s) is unknown", l.name, l.kind)
		return underlay{incomplete: true, notes: []string{note}}
	}
	hw := inspect(l)
	if hw.err != nil {
		// It may be a virtual function, which shares its port with other interfaces.
		note := fmt.Sprintf("the port beneath %s is unknown: %v", l.name, hw.err)
		return underlay{incomplete: true, rate: hw.rate, notes: []string{note}}
	}
	u := onePort(cmp.Or(hw.port, l.name), hw.rate)
	u.node = hw.attachment.Node
	if hw.adapter != "" {
		u.adapters = []string{hw.adapter}
		u.rates[reported(qos.Device, hw.adapter)] = hw.attachment.Rate.Value
	}
	return u
}

func onePort(name string, rate qos.Rate) underlay {
	return underlay{ports: []string{name}, rate: rate, rates: map[qos.Component]qos.Rate{reported(qos.Port, name): rate}}
}

// isStacked reports whether l sends through its parent. The parent of a veth is only its peer.
func (l *link) isStacked() bool {
	switch l.kind {
	case "vlan", "macvlan", "macvtap", "ipvlan", "ipvtap", "macsec", "ipoib":
		return l.parent != 0 && (l.parent != l.index || l.parentNamespace >= 0)
	}
	return false
}

// HasForeignParent reports whether the named interface is stacked, at any depth, on one
// in another network namespace, as a container's macvlan is. Only netlink makes that known.
func HasForeignParent(name string) (foreign, known bool, err error) {
	l, err := linkNamed(name)
	if err != nil || l.kind == unknownKind {
		return false, false, err
	}
	ls, err := cachedLinks()
	return ls.hasForeignParent(l, maxNesting), err == nil, err
}

func (ls links) hasForeignParent(l *link, depth int) bool {
	if l.isStacked() && l.parentNamespace >= 0 {
		return true
	}
	return depth > 0 && slices.ContainsFunc(ls, func(lower *link) bool {
		isLower := lower.master == l.index || (l.isStacked() && lower.index == l.parent)
		return isLower && ls.hasForeignParent(lower, depth-1)
	})
}

// resolveParent resolves the link that l is stacked on.
func (ls links) resolveParent(l *link, inspect inspector, depth int) underlay {
	if parent := ls.byIndex(l.parent); parent != nil && l.parentNamespace < 0 {
		return ls.resolve(parent, inspect, depth-1)
	}
	u := onePort(fmt.Sprintf("link %d of namespace %d", l.parent, l.parentNamespace), inspect(l).rate)
	u.notes = []string{"the port beneath " + l.name + " is in another network namespace"}
	return u
}

// resolveMembers resolves a bond or a bridge. A flow uses one member at a time, and
// that may be any of them. So it depends on all, and has the speed of the slowest.
func (ls links) resolveMembers(l *link, inspect inspector, depth int) underlay {
	var all, physical underlay
	for _, m := range ls {
		if m.master != l.index {
			continue
		}
		member := ls.resolve(m, inspect, depth-1)
		all.addMember(member, m.up)
		if len(member.adapters) > 0 || member.incomplete {
			physical.addMember(member, m.up)
		}
	}
	switch {
	case l.kind == "bridge" && len(physical.ports) > 0:
		return physical // the other members lead to containers and guests
	case len(all.ports) == 0:
		all.incomplete = true
	}
	return all
}
