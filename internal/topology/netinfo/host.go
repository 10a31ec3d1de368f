package netinfo

import (
	"bytes"
	"net"
	"net/netip"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A Host answers questions about the ends of paths. It remembers what the system has told
// it, so it serves for one moment and one goroutine.
type Host struct {
	links      links
	neighbours []neighbourEntry
	beneath    func(*link) underlay
	nextHops   func(flow) ([]hop, error)
	// setting returns one of Linux's IPv4 settings for an interface or for "all", or 0 if
	// it cannot be read. That is the default, and the value that isolates the least.
	setting func(sysctl) int
}

// A neighbourEntry says that an address was found at a link address, by way of a link.
type neighbourEntry struct {
	neighbour
	linkAddr net.HardwareAddr
}

type neighbour struct {
	link int
	addr netip.Addr
}

// A flow is what routing looks at in a packet. Any field but the addresses may be zero.
type flow struct {
	from, to netip.AddrPort
	protocol uint8
	// via is the index of the link that the sender asks for.
	via int
}

// A hop is one of the ways by which a route leaves the host.
type hop struct {
	link    int
	gateway netip.Addr
	// bits is the length of the route's prefix.
	bits int
}

type sysctl struct{ iface, name string }

// Look reads the host's links and neighbours.
func Look() (*Host, error) {
	ls, err := cachedLinks()
	if err != nil {
		return nil, err
	}
	neighbours, err := readNeighbours()
	if isShortage(err) { // without netlink the ports are unknown, so the neighbours do not matter
		return nil, err
	}
	type answer struct {
		hops []hop
		err  error
	}
	route := remember(func(f flow) answer {
		hops, err := nextHops(f)
		return answer{hops, err}
	})
	return &Host{
		links:      ls,
		neighbours: neighbours,
		beneath:    remember(func(l *link) underlay { return ls.beneath(l, inspect) }),
		setting:    remember(readSetting),
		nextHops:   func(f flow) ([]hop, error) { return route(f).hops, route(f).err },
	}, nil
}

// remember returns a function that calls f once for each argument.
func remember[K comparable, V any](f func(K) V) func(K) V {
	results := make(map[K]V)
	return func(key K) V {
		result, known := results[key]
		if !known {
			result = f(key)
			results[key] = result
		}
		return result
	}
}

// IsOwn reports whether addr is on one of this host's interfaces.
func IsOwn(addr netip.Addr) bool {
	ls, _ := cachedLinks() // after an error, the address is not known to be this host's
	return addr.IsLoopback() || ls.holding(addr) != nil
}

// Subnet returns the subnet of a local address, if peer is in it too.
func (h *Host) Subnet(local, peer netip.Addr) (netip.Prefix, bool) {
	l := h.links.holding(local)
	if l == nil || l.isPortless() {
		return netip.Prefix{}, false
	}
	subnet := l.prefixOf(local).Masked()
	return subnet, subnet.Contains(peer.WithZone(""))
}

// Sight returns what this host knows of a peer that is a neighbour of the interface that
// holds a local address.
func (h *Host) Sight(local, peer netip.Addr) verbs.Sighting {
	holder := h.links.holding(local)
	if holder == nil {
		return verbs.Sighting{}
	}
	segment := h.segment(holder, local, nil)
	var seen verbs.Sighting
	// The holder comes first. Another link has the entry if the route leaves by that.
	for _, l := range slices.Backward(segment) {
		if linkAddr := h.linkAddrOf(neighbour{l.index, peer.WithZone("")}); linkAddr != nil {
			seen.LinkAddr = linkAddr
		}
	}
	if seen.LinkAddr == nil {
		return seen
	}
	for _, l := range segment {
		for _, p := range l.addrs {
			if p.Addr().Is4() && !p.Addr().IsLinkLocalUnicast() && !slices.Contains(seen.Subnets, p.Masked()) {
				seen.Subnets = append(seen.Subnets, p.Masked())
			}
		}
	}
	return seen
}

func (h *Host) linkAddrOf(n neighbour) net.HardwareAddr {
	i := slices.IndexFunc(h.neighbours, func(e neighbourEntry) bool { return e.neighbour == n })
	if i < 0 {
		return nil
	}
	return h.neighbours[i].linkAddr
}

// segment returns holder, which has the address local, followed by the other links that
// seem to be on its Ethernet segment. subnets are those that the peer knows to be there.
//
// Links in one subnet are taken to be on one segment. Links in different subnets are so
// only on evidence, since a host with a switch for each looks no different.
func (h *Host) segment(holder *link, local netip.Addr, subnets []netip.Prefix) links {
	own := holder.prefixOf(local)
	inSubnet := func(p netip.Prefix) bool {
		mutual := p.Contains(own.Addr()) && own.Contains(p.Addr())
		return mutual || slices.Contains(subnets, p.Masked())
	}
	segment := links{holder}
	if local.Zone() != "" {
		return segment
	}
	heard := h.hearingWith(holder)
	for _, l := range h.links {
		if l != holder && l.resolvesAddrs() && (heard[l.index] || slices.ContainsFunc(l.addrs, inSubnet)) {
			segment = append(segment, l)
		}
	}
	return segment
}

// hearingWith returns the indexes of the links that have one of l's IPv4 neighbours, at
// the same link address. Linux makes an entry on each link that answers a broadcast.
func (h *Host) hearingWith(l *link) map[int]bool {
	known := make(map[netip.Addr]net.HardwareAddr)
	for _, e := range h.neighbours {
		if e.link == l.index && e.addr.Is4() {
			known[e.addr] = e.linkAddr
		}
	}
	heard := make(map[int]bool)
	for _, e := range h.neighbours {
		if bytes.Equal(known[e.addr], e.linkAddr) {
			heard[e.link] = true
		}
	}
	return heard
}

// resolvesAddrs reports whether l takes part in ARP and neighbour discovery. A bond or a
// bridge does that for its members, and those of a VRF have routes of their own.
func (l *link) resolvesAddrs() bool {
	return !l.noARP && !l.isPortless() && l.master == 0
}
