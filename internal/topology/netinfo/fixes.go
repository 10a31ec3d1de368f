package netinfo

import (
	"net/netip"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const (
	// firstTable plus a link's index is the routing table that a fix gives the link.
	firstTable = 7400
	// maxMembers is the most addresses on a segment that one path's fixes cover.
	maxMembers = 64
)

// A member is one of the host's addresses on a segment.
type member struct {
	link   *link
	prefix netip.Prefix
}

// fixes returns the changes that give a port to each address on holder's segment. They
// cover the whole segment, because a fault may keep another address from being probed.
// What cannot be looked up gets no fix.
func (h *Host) fixes(holder *link, q EndQuery) []verbs.Fix {
	segment := h.segment(holder, q.Local.Addr(), q.Seen.Subnets)
	subnet := holder.prefixOf(q.Local.Addr())
	members := []member{{holder, subnet}}
	for _, l := range segment {
		for _, p := range l.addrs {
			usable := p.Addr().BitLen() == subnet.Addr().BitLen() && !p.Addr().IsLinkLocalUnicast()
			if usable && p != subnet && len(members) < maxMembers {
				members = append(members, member{l, p})
			}
		}
	}
	// Only the addresses in the path's own subnet are known to be used with this peer.
	alike := slices.DeleteFunc(slices.Clone(members), func(m member) bool { return !subnet.Contains(m.prefix.Addr()) })

	var fixes []verbs.Fix
	claimed := slices.ContainsFunc(members, func(m member) bool { return h.isClaimed(m, segment, q.Peer.Addr()) })
	if claimed {
		fixes = h.arpFixes(segment)
	}
	if slices.ContainsFunc(alike, func(m member) bool { return h.needsRule(m, q, claimed) }) {
		// Which link's route comes first can change, so every address gets a rule.
		for _, m := range alike {
			fixes = append(fixes, h.routeFixes(m, q.Peer.Addr())...)
		}
	}
	for _, m := range h.filteredUplinks(subnet, q) {
		fixes = append(fixes, h.routeFixes(m, q.Peer.Addr())...)
	}
	if claimed || h.isSeenElsewhere(holder, q) {
		for _, m := range members {
			fixes = append(fixes, h.entryFix(m, q.Peer.Addr()))
		}
	}
	return fixes
}

// entryFix returns the fix for an entry for m that a neighbour has learned wrongly. A gateway
// cannot be told to forget its entry, but it corrects that when m's link asks for it anew.
func (h *Host) entryFix(m member, peer netip.Addr) verbs.Fix {
	way, _ := h.hopFor(m, peer)
	if m.link.isOnLink(peer) || !m.prefix.Contains(way.gateway) {
		return verbs.Fix{Kind: verbs.FixNeighbour, Prefix: m.prefix}
	}
	return verbs.Fix{Kind: verbs.FixGateway, Prefix: m.prefix, Gateway: way.gateway}
}

// filteredUplinks returns the addresses outside subnet that have a route to the peer, but
// that cannot be probed because rp_filter or arp_filter expects the peer on another link.
func (h *Host) filteredUplinks(subnet netip.Prefix, q EndQuery) []member {
	if !subnet.Addr().Is4() || subnet.Contains(q.Peer.Addr()) {
		return nil
	}
	uplinks, _ := h.uplinks(q)
	var found []member
	for _, l := range uplinks {
		for _, p := range l.addrs {
			m := member{l, p}
			if p.Addr().Is4() && !subnet.Contains(p.Addr()) && h.arpOf(l).needsRoute() && h.needsRule(m, q, false) {
				found = append(found, m)
			}
		}
	}
	return found
}

// usesOtherPort reports whether l depends on a port that holder does not.
func (h *Host) usesOtherPort(l, holder *link) bool {
	own, other := h.beneath(holder).ports, h.beneath(l)
	isNew := func(port string) bool { return !slices.Contains(own, port) }
	return l != holder && (other.incomplete || slices.ContainsFunc(other.ports, isNew))
}

// isClaimed reports whether ARP may lead the packets for m to another port.
func (h *Host) isClaimed(m member, segment links, peer netip.Addr) bool {
	if !m.prefix.Contains(peer) && h.links.find(func(l *link) bool { return l.isOnLink(peer) }) != nil {
		peer = h.neighbourOf(m) // the peer would use an address in m's own subnet
	}
	return slices.ContainsFunc(segment, func(l *link) bool {
		if !h.usesOtherPort(l, m.link) {
			return false
		}
		claims, _ := h.claims(l, m.prefix.Addr(), peer)
		return claims
	})
}

// neighbourOf returns an address in m's subnet that is not this host's, or a far one if
// there is none.
func (h *Host) neighbourOf(m member) netip.Addr {
	for a := m.prefix.Masked().Addr().Next(); m.prefix.Contains(a); a = a.Next() {
		if h.links.holding(a) == nil {
			return a
		}
	}
	return farAway(m.prefix.Addr())
}

// needsRule reports whether routing sends m's packets by another port, and whether that
// matters. It always does if the ARP settings are about to change.
func (h *Host) needsRule(m member, q EndQuery, changesARP bool) bool {
	q.Local = netip.AddrPortFrom(m.prefix.Addr(), q.Local.Port())
	if q.Interface != "" {
		q.Interface = m.link.name
	}
	hops, _ := h.departures(m.link, q)
	if changesARP || (m.prefix.Addr().Is4() && h.arpOf(m.link).needsRoute()) {
		hops, _ = h.routed(q.Local, q.Peer, 0)
	}
	return slices.ContainsFunc(hops, func(hop hop) bool {
		l := h.links.byIndex(hop.link)
		return l != nil && h.usesOtherPort(l, m.link)
	})
}

func (h *Host) arpFixes(segment links) []verbs.Fix {
	var fixes []verbs.Fix
	// A higher value for all links would override that of each.
	if h.setting(sysctl{"all", "arp_ignore"}) > 2 || h.setting(sysctl{"all", "arp_announce"}) > 2 {
		fixes = append(fixes, verbs.Fix{Kind: verbs.FixARP, Interface: "all"})
	}
	for _, l := range segment {
		if s := h.arpOf(l); !s.answersOnlyOwn() || !s.announcesOnlyOwn() {
			fixes = append(fixes, verbs.Fix{Kind: verbs.FixARP, Interface: l.name})
		}
	}
	return fixes
}

// routeFixes returns rules and routes that send m's packets for peer by m's own link. It
// returns none if m is not an address to use with that peer.
func (h *Host) routeFixes(m member, peer netip.Addr) []verbs.Fix {
	table := uint32(firstTable + m.link.index)
	toSubnet := verbs.Fix{Kind: verbs.FixRoute, Interface: m.link.name, Prefix: m.prefix.Masked(), Table: table}
	rule := verbs.Fix{Kind: verbs.FixRule, Prefix: m.prefix, Table: table}
	if m.prefix.Contains(peer) {
		return []verbs.Fix{toSubnet, rule}
	}
	way, leadsThere := h.hopFor(m, peer)
	if !leadsThere || m.link.isOnLink(peer) {
		return nil
	}
	toPeer := toSubnet
	if !way.gateway.IsValid() {
		toPeer.Prefix = netip.PrefixFrom(peer, peer.BitLen())
		return []verbs.Fix{toSubnet, toPeer, rule}
	}
	toPeer.Prefix, toPeer.Gateway = netip.PrefixFrom(peer, way.bits).Masked(), way.gateway

	// That route would also take the packets for the host's other networks, such as those of
	// its containers. Each rule goes ahead of the ones before, so the exceptions come last.
	keepOthers := verbs.Fix{Kind: verbs.FixLongerRoutes, Prefix: netip.PrefixFrom(m.prefix.Addr(), way.bits)}
	fixes := []verbs.Fix{toSubnet, toPeer, rule, keepOthers}
	if h.links.find(func(l *link) bool { return l != m.link && l.isOnLink(m.prefix.Addr()) }) != nil {
		fixes = append(fixes, verbs.Fix{Kind: verbs.FixSubnetRule, Prefix: m.prefix, Table: table})
	}
	return fixes
}

// hopFor returns the gateway on m's link that leads to peer, and the length of the prefix
// that the main table has for peer. The gateway is the zero Addr if peer is on the link, and
// the unspecified address if none is known. It reports false if peer is a neighbour of
// another link.
func (h *Host) hopFor(m member, peer netip.Addr) (way hop, leadsThere bool) {
	to := netip.AddrPortFrom(peer, 0)
	own, _ := h.nextHops(flow{to: to, via: m.link.index})
	usual, _ := h.nextHops(flow{to: to})
	if len(usual) > 0 {
		way.bits = usual[0].bits
	}
	for _, hop := range slices.Concat(own, usual) {
		if hop.link == m.link.index || m.prefix.Contains(hop.gateway) {
			way.gateway = hop.gateway
			return way, true
		}
	}
	way.gateway = netip.PrefixFrom(peer, 0).Masked().Addr()
	return way, slices.ContainsFunc(usual, func(hop hop) bool { return hop.gateway.IsValid() })
}

// A Hazard is a group of interfaces whose settings let one carry another's traffic.
type Hazard struct {
	Interfaces []string
	Fixes      []verbs.Fix
}

// Hazards returns the settings that would defeat the paths of a listener on this host,
// for peers in its subnets and peers beyond its default routes.
func (h *Host) Hazards() []Hazard {
	var hazards []Hazard
	for _, l := range h.links {
		if !l.up || l.kind == unknownKind || !l.resolvesAddrs() {
			continue
		}
		for _, p := range l.addrs {
			if !p.Addr().IsLinkLocalUnicast() {
				hazards = addHazard(hazards, h.hazardOf(member{l, p}))
			}
		}
	}
	return hazards
}

func (h *Host) hazardOf(m member) Hazard {
	q := EndQuery{Local: netip.AddrPortFrom(m.prefix.Addr(), 0), Steering: verbs.SteerRoute}
	far := farAway(m.prefix.Addr())
	var hazard Hazard
	for _, peer := range []netip.Addr{h.neighbourOf(m), far} {
		q.Peer = netip.AddrPortFrom(peer, 0)
		if hops, _ := h.nextHops(flow{to: q.Peer, via: m.link.index}); leavesBy(hops, m.link) {
			hazard.Fixes = append(hazard.Fixes, h.fixes(m.link, q)...)
		}
	}
	// A neighbour's entry is for that host to mend.
	hazard.Fixes = slices.DeleteFunc(hazard.Fixes, func(f verbs.Fix) bool { return f.Kind == verbs.FixNeighbour })
	for _, l := range h.segment(m.link, m.prefix.Addr(), nil) {
		hazard.Interfaces = union(hazard.Interfaces, []string{l.name})
	}
	return hazard
}

// addHazard merges next into the hazard of the same interfaces, or appends it.
func addHazard(hazards []Hazard, next Hazard) []Hazard {
	if len(next.Fixes) == 0 {
		return hazards
	}
	i := slices.IndexFunc(hazards, func(known Hazard) bool { return slices.Equal(known.Interfaces, next.Interfaces) })
	if i < 0 {
		return append(hazards, next)
	}
	hazards[i].Fixes = append(hazards[i].Fixes, next.Fixes...)
	return hazards
}
