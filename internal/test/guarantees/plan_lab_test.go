//go:build lab

package guarantees

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
)

// A plan is a random Ethernet network in which host a dials host b.
type plan struct {
	families []family
	switches int
	subnets  []subnet
	hosts    [2]host
	// routed means that the hosts are on different prefixes, with a gateway between them.
	routed bool
}

// A family is a version of IP, as an option of the command ip.
type family string

const (
	ipv4 family = "-4"
	ipv6 family = "-6"
)

// A subnet is a prefix in each family. In a routed plan, each host has prefixes of its own.
type subnet struct {
	number   int
	onSwitch int
	tagged   bool // its VLAN ID is its number
}

// A host has the commands that set it up, and what they make.
type host struct {
	name       string
	ports      []port
	interfaces []hostInterface
	script     script
	// routes are those through a gateway.
	routes []gatewayRoute
}

// A gatewayRoute leads by an interface to one of the peer's subnets, or to all if that is 0.
type gatewayRoute struct {
	by     string
	subnet int
}

func (h host) hasRoute(by hostInterface, to subnet) bool {
	return slices.Contains(h.routes, gatewayRoute{by.name, 0}) || slices.Contains(h.routes, gatewayRoute{by.name, to.number})
}

// A port is one end of a veth pair. The other end, its plug, is in a switch.
type port struct {
	name, plug string
	onSwitch   int
}

// A hostInterface is what has a host's address on a subnet, in each family.
type hostInterface struct {
	name   string
	uplink string // the port, bridge or bond that it is, or is on top of
	subnet subnet
	site   int
	number int // the last part of the address
}

const gatewayNumber = 254

func (i hostInterface) prefix(f family) netip.Prefix {
	if f == ipv4 {
		return netip.MustParsePrefix(fmt.Sprintf("10.%d.%d.%d/24", i.site, i.subnet.number, i.number))
	}
	return netip.MustParsePrefix(fmt.Sprintf("fd00:%d:%d::%d/64", i.site, i.subnet.number, i.number))
}

func (i hostInterface) addr(f family) netip.Addr { return i.prefix(f).Addr() }

func (i hostInterface) gateway(f family) netip.Addr {
	i.number = gatewayNumber
	return i.addr(f)
}

// A script is lines of bash.
type script []string

func (s *script) add(format string, args ...any) { *s = append(*s, fmt.Sprintf(format, args...)) }

// set writes a setting under /proc/sys/net.
func (s *script) set(path string, value int) { s.add("echo %d >/proc/sys/net/%s", value, path) }

func (s script) String() string { return strings.Join(s, "\n") }

// A planner makes a plan.
type planner struct {
	plan
	random *rand.Rand
	// stacked allows bonds and VLANs.
	stacked bool
}

func newPlan(r *rand.Rand, stacked bool) plan {
	p := planner{random: r, stacked: stacked}
	p.families = pick(r, []family{ipv4}, []family{ipv4}, []family{ipv6}, []family{ipv4, ipv6})
	p.routed = r.IntN(5) == 0
	subnets := pick(r, 1, 1, 2, 2, 2, 3)
	p.switches = pick(r, 1, subnets, subnets)
	for i := range subnets {
		p.subnets = append(p.subnets, subnet{i + 1, i % p.switches, stacked && r.IntN(3) == 0})
	}
	for side, name := range []string{"a", "b"} {
		p.hosts[side].name = name
		for i := range pick(r, 1, 2, 2, 2, 2, 2, 2, 2, 3, 3) {
			p.addUplink(side, i)
		}
	}
	for side := range p.hosts {
		p.configure(side)
	}
	return p.plan
}

func (h *host) addPort(onSwitch int) string {
	n := len(h.ports)
	h.ports = append(h.ports, port{fmt.Sprint("eth", n), fmt.Sprint(h.name, n), onSwitch})
	return h.ports[n].name
}

// addUplink adds a port, a bridge or a bond, with one or two interfaces.
func (p *planner) addUplink(side, index int) {
	h := &p.hosts[side]
	s := p.subnets[index%len(p.subnets)]
	if index > 0 && p.random.IntN(6) == 0 {
		s = pick(p.random, p.subnets...)
	}
	uplink := h.addPort(s.onSwitch)
	switch kind := p.random.IntN(8); {
	case kind == 0:
		h.script.add("ip link add br%d up type bridge mcast_snooping 0", index)
		h.script.add("ip link set %s master br%d", uplink, index)
		uplink = fmt.Sprint("br", index)
	case kind <= 2 && p.stacked:
		h.script.add("ip link add bond%d up type bond mode active-backup miimon 100", index)
		for _, member := range []string{uplink, h.addPort(s.onSwitch)} {
			h.script.add("ip link set %s down; ip link set %[1]s master bond%d", member, index)
		}
		uplink = fmt.Sprint("bond", index)
	}
	p.addInterface(side, uplink, s)
	if other := pick(p.random, p.subnets...); other.onSwitch == s.onSwitch && p.random.IntN(5) == 0 {
		p.addInterface(side, uplink, other)
	}
}

// addInterface puts addresses on the uplink itself, or on a VLAN or a macvlan on top of it.
func (p *planner) addInterface(side int, uplink string, s subnet) {
	h := &p.hosts[side]
	i := hostInterface{name: uplink, uplink: uplink, subnet: s, site: 1, number: 10*(side+1) + len(h.interfaces)}
	if p.routed {
		i.site += side
	}
	switch {
	case s.tagged:
		i.name = fmt.Sprintf("%s.%d", uplink, s.number)
		if !slices.ContainsFunc(h.interfaces, func(other hostInterface) bool { return other.name == i.name }) {
			h.script.add("ip link add %s link %s up type vlan id %d", i.name, uplink, s.number)
		}
	case p.random.IntN(8) == 0:
		i.name = fmt.Sprint("macvlan", len(h.interfaces))
		h.script.add("ip link add %s link %s up type macvlan mode bridge", i.name, uplink)
	}
	for _, f := range p.families {
		h.script.add("ip addr add %v dev %s", i.prefix(f), i.name)
	}
	h.interfaces = append(h.interfaces, i)
}

// configure leaves a host with Linux's defaults, sets it up as a careful operator
// would, or does some of that at random.
func (p *planner) configure(side int) {
	h := &p.hosts[side]
	if p.routed {
		p.addRoutesToPeer(side)
	}
	switch p.random.IntN(4) {
	case 0:
	case 1:
		h.script.set("ipv4/conf/all/arp_ignore", 1)
		h.script.set("ipv4/conf/all/arp_announce", 2)
		p.addSourceRules(h, h.interfaces)
	default:
		p.setAtRandom(h, "arp_ignore", 0, 1, 1, 2)
		p.setAtRandom(h, "arp_announce", 0, 1, 2, 2)
		p.setAtRandom(h, "arp_filter", 0, 1)
		p.setAtRandom(h, "rp_filter", 0, 1, 2)
		p.addSourceRules(h, pick(p.random, nil, h.interfaces, h.interfaces, h.interfaces[:1], h.interfaces[1:]))
	}
}

// setAtRandom gives an IPv4 setting one value for all interfaces, or a value for each.
func (p *planner) setAtRandom(h *host, setting string, values ...int) {
	if p.random.IntN(3) > 0 {
		h.script.set("ipv4/conf/all/"+setting, pick(p.random, values...))
		return
	}
	for _, i := range h.interfaces {
		h.script.set("ipv4/conf/"+i.name+"/"+setting, pick(p.random, values...))
	}
}

// addRoutesToPeer adds a default route, and perhaps a route by each interface to the
// peer's subnet of the same number.
func (p *planner) addRoutesToPeer(side int) {
	h := &p.hosts[side]
	byEach := p.random.IntN(2) == 0
	for _, f := range p.families {
		h.script.add("ip %s route add default via %v dev %s", f, h.interfaces[0].gateway(f), h.interfaces[0].name)
		h.routes = append(h.routes, gatewayRoute{h.interfaces[0].name, 0})
		if !byEach {
			continue
		}
		for n, i := range h.interfaces {
			peer := i
			peer.site = p.hosts[1-side].interfaces[0].site
			h.script.add("ip %s route add %v via %v dev %s metric %d", f, peer.prefix(f).Masked(), i.gateway(f), i.name, n+1)
			h.routes = append(h.routes, gatewayRoute{i.name, i.subnet.number})
		}
	}
}

// addSourceRules makes packets from each interface's addresses leave by that interface.
func (p *planner) addSourceRules(h *host, interfaces []hostInterface) {
	for _, f := range p.families {
		for _, i := range interfaces {
			h.script.add("ip %s rule add from %v table %d", f, i.addr(f), i.number)
			h.script.add("ip %s route add %v dev %s table %d", f, i.prefix(f).Masked(), i.name, i.number)
			if p.routed {
				h.script.add("ip %s route add default via %v dev %s table %d", f, i.gateway(f), i.name, i.number)
				h.routes = append(h.routes, gatewayRoute{i.name, 0})
			}
		}
	}
}

// gatewayHost returns a router with an interface on each subnet.
func (p plan) gatewayHost() host {
	h := host{name: "g"}
	h.script.set("ipv4/conf/all/forwarding", 1)
	h.script.set("ipv6/conf/all/forwarding", 1)
	h.script.set("ipv4/conf/all/arp_ignore", 1)
	h.script.set("ipv4/conf/all/arp_announce", 2)
	for _, s := range p.subnets {
		for site := 1; site <= 2; site++ {
			i := hostInterface{name: h.addPort(s.onSwitch), subnet: s, site: site, number: gatewayNumber}
			if s.tagged {
				h.script.add("ip link add %s.v link %[1]s up type vlan id %d", i.name, s.number)
				i.name += ".v"
			}
			for _, f := range p.families {
				h.script.add("ip addr add %v dev %s", i.prefix(f), i.name)
			}
		}
	}
	return h
}

// addrs returns all of a host's addresses.
func (p plan) addrs(side int) []netip.Addr {
	var addrs []netip.Addr
	for _, f := range p.families {
		for _, i := range p.hosts[side].interfaces {
			addrs = append(addrs, i.addr(f))
		}
	}
	return addrs
}

// cabledForRedundancy reports whether the right settings would give two paths that
// share no port. The library cannot know of a gateway that no route names.
func (p plan) cabledForRedundancy() bool {
	var pairs [][2]string
	for _, a := range p.hosts[0].interfaces {
		for _, b := range p.hosts[1].interfaces {
			joined := a.subnet == b.subnet
			if p.routed {
				joined = p.hosts[0].hasRoute(a, b.subnet) && p.hosts[1].hasRoute(b, a.subnet)
			}
			if !joined {
				continue
			}
			if slices.ContainsFunc(pairs, func(other [2]string) bool { return other[0] != a.uplink && other[1] != b.uplink }) {
				return true
			}
			pairs = append(pairs, [2]string{a.uplink, b.uplink})
		}
	}
	return false
}

func (p plan) String() string {
	var b strings.Builder
	for _, h := range p.hosts {
		fmt.Fprintf(&b, "\n# host %s:", h.name)
		for _, port := range h.ports {
			fmt.Fprintf(&b, " %s is in switch%d.", port.name, port.onSwitch)
		}
		fmt.Fprintf(&b, "\n%v", h.script)
	}
	return b.String()
}
