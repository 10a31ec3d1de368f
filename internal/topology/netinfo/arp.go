package netinfo

import (
	"net/netip"
	"slices"
)

// arpSettings are the settings that decide which addresses a link uses in ARP.
type arpSettings struct {
	ignore, announce int
	// rpFilter is 1 for strict and 2 for loose.
	rpFilter int
	filter   bool
}

// arpOf returns the settings in force on l. Linux takes the higher of the link's own value
// and the one for all links.
func (h *Host) arpOf(l *link) arpSettings {
	get := func(name string) int { return max(h.setting(sysctl{"all", name}), h.setting(sysctl{l.name, name})) }
	return arpSettings{
		ignore:   get("arp_ignore"),
		announce: get("arp_announce"),
		rpFilter: get("rp_filter"),
		filter:   get("arp_filter") != 0,
	}
}

// answersOnlyOwn reports whether the link ignores requests for other links' addresses.
func (s arpSettings) answersOnlyOwn() bool { return s.ignore == 1 || s.ignore == 2 || s.ignore == 8 }

// announcesOnlyOwn reports whether the link's requests never name another link's address
// as their sender. The value 1 still lets them within one subnet.
func (s arpSettings) announcesOnlyOwn() bool { return s.announce == 2 }

// needsRoute reports whether the link answers only those whom the answer's route reaches
// by way of this link.
func (s arpSettings) needsRoute() bool { return s.filter || s.rpFilter == 1 }

// farAway returns an address in the family of addr that only a default route should
// cover. Both are reserved for documentation. They are looked up, and nothing is sent to them.
func farAway(addr netip.Addr) netip.Addr {
	if addr.Is4() {
		return netip.AddrFrom4([4]byte{203, 0, 113, 254})
	}
	return netip.MustParseAddr("3fff:fff::fffe")
}

// claims reports whether l may tell its neighbours that the address local, which another
// link holds, is at l's own link address. IPv6 never does that.
func (h *Host) claims(l *link, local, peer netip.Addr) (bool, error) {
	if !local.Is4() {
		return false, nil
	}
	// The request comes from the peer, or from the gateway that leads to it.
	from := netip.AddrPortFrom(local, 0)
	toPeer, err := h.nextHops(flow{from: from, to: netip.AddrPortFrom(peer, 0)})
	if err != nil {
		return false, err
	}
	toAsker := slices.Clone(toPeer)
	for _, hop := range toPeer {
		if !hop.gateway.Is4() {
			continue
		}
		toGateway, err := h.nextHops(flow{from: from, to: netip.AddrPortFrom(hop.gateway, 0)})
		if err != nil {
			return false, err
		}
		toAsker = append(toAsker, toGateway...)
	}
	s := h.arpOf(l)
	hasIPv4 := slices.ContainsFunc(l.addrs, func(p netip.Prefix) bool { return p.Addr().Is4() })
	filtered := (s.needsRoute() && !leavesBy(toAsker, l)) || (s.rpFilter != 0 && !hasIPv4)
	if !s.answersOnlyOwn() && !filtered {
		return true, nil
	}
	if s.announcesOnlyOwn() {
		return false, nil
	}
	// Any packet from local that leaves by l can cause a request in local's name. Every
	// neighbour that has an entry for local then changes it, whoever was asked.
	toOthers, err := h.nextHops(flow{from: from, to: netip.AddrPortFrom(farAway(local), 0)})
	return leavesBy(toAsker, l) || leavesBy(toOthers, l), err
}
