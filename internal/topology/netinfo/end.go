package netinfo

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// An EndQuery asks about this host's end of a path.
type EndQuery struct {
	// Local and Peer have the port 0 where that is not known.
	Local, Peer netip.AddrPort
	Steering    verbs.Steering
	// Interface is the one that a dialer's path names. It is empty for a listener.
	Interface string
	// Seen is what the peer has said of this host, if anything.
	Seen verbs.Sighting
	// Labels become components where they cover an interface that the path uses.
	Labels []qos.Label
}

// A crossing is the links that a path's packets may cross at this host.
type crossing struct {
	out, in  links
	gateways []netip.Addr
}

// End returns what a path depends on at this host, in both directions.
func (h *Host) End(q EndQuery) (verbs.End, error) {
	local := q.Local.Addr()
	holder := h.links.holding(local)
	if holder == nil {
		// A route of the type local gives the host addresses that are on no link.
		holder = h.links.find(func(l *link) bool { return l.loopback })
	}
	if holder == nil {
		return verbs.End{}, verbs.NoAddress("%v is not an address of this host", local)
	}
	if q.Steering == verbs.SteerSubnet || holder.kind == unknownKind || local.Zone() != "" {
		return h.describeEnd(crossing{out: links{holder}, in: links{holder}}, q), nil
	}
	c, err := h.cross(holder, q)
	if err != nil {
		return verbs.End{}, fmt.Errorf("look up the routes from %v to %v: %w", local, q.Peer.Addr(), err)
	}
	end := h.describeEnd(c, q)
	if !holder.isPortless() {
		end.Fixes = h.fixes(holder, q)
	}
	return end, nil
}

// cross finds the links of the path that q describes. holder has its local address.
func (h *Host) cross(holder *link, q EndQuery) (crossing, error) {
	hops, err := h.departures(holder, q)
	if err != nil {
		return crossing{}, err
	}
	var c crossing
	for _, hop := range hops {
		l := h.links.byIndex(hop.link)
		if l == nil {
			return c, errors.New("the route does not name its interfaces")
		}
		c.out = c.out.with(l)
		if hop.gateway.IsValid() {
			c.gateways = append(c.gateways, l.addr(netip.PrefixFrom(hop.gateway, 0)))
		}
	}
	if holder.isPortless() {
		c.in, err = h.uplinks(q)
	} else {
		c.in, err = h.arrivals(holder, q)
	}
	return c, err
}

// routed returns the hops that routing may choose for packets between two addresses, by
// way of the link with the index via unless that is 0. A multipath route has several, and
// rules may tell TCP and RoCE from other packets. It fails only if it cannot ask.
func (h *Host) routed(from, to netip.AddrPort, via int) ([]hop, error) {
	const tcp, udp, rocePort = 6, 17, 4791
	anyFrom, anyTo := netip.AddrPortFrom(from.Addr(), 0), netip.AddrPortFrom(to.Addr(), 0)
	var all []hop
	for _, f := range []flow{
		{anyFrom, anyTo, 0, via},
		{from, to, tcp, via},
		{anyFrom, netip.AddrPortFrom(to.Addr(), rocePort), udp, via},
	} {
		hops, err := h.nextHops(f)
		if err != nil {
			return nil, err
		}
		for _, hop := range hops {
			if !slices.Contains(all, hop) {
				all = append(all, hop)
			}
		}
	}
	return all, nil
}

func leavesBy(hops []hop, l *link) bool {
	return slices.ContainsFunc(hops, func(hop hop) bool { return hop.link == l.index })
}

// departures returns the hops by which the path's packets may leave.
func (h *Host) departures(holder *link, q EndQuery) ([]hop, error) {
	usual, err := h.routed(q.Local, q.Peer, 0)
	if err != nil {
		return nil, err
	}
	var via *link
	switch q.Steering {
	case verbs.SteerAddress:
		via = holder
	case verbs.SteerBound, verbs.SteerHinted:
		// A dialer names its interface only if routing would not choose it: see Detour.
		via = h.links.find(func(l *link) bool { return l.name == q.Interface && !leavesBy(usual, l) })
	}
	if q.Steering == verbs.SteerRoute && !holder.isPortless() && !leavesBy(usual, holder) {
		usual = append(usual, hop{link: holder.index})
	}
	if via == nil && len(usual) > 0 {
		return usual, nil
	}
	if via == nil {
		via = holder
	}
	hops, err := h.routed(q.Local, q.Peer, via.index)
	if q.Local.Addr().Is4() || q.Steering == verbs.SteerBound {
		hops = slices.DeleteFunc(hops, func(hop hop) bool { return hop.link != via.index })
	}
	if !leavesBy(hops, via) {
		hops = append(hops, hop{link: via.index})
	}
	return hops, err
}

// uplinks returns the links that have a route to the peer. The network may deliver by any
// of them the packets for an address that is on a loopback or dummy link.
func (h *Host) uplinks(q EndQuery) (links, error) {
	var found links
	for _, l := range h.links {
		if l.isPortless() || len(l.addrs) == 0 {
			continue
		}
		// Without a source, a rule for the address cannot hide a link's route.
		hops, err := h.nextHops(flow{to: q.Peer, via: l.index})
		if err != nil {
			return nil, err
		}
		if leavesBy(hops, l) {
			found = append(found, l)
		}
	}
	return found, nil
}

// arrivals returns the links at which the peer's packets arrive, or later may.
func (h *Host) arrivals(holder *link, q EndQuery) (links, error) {
	in := links{holder}
	elsewhere := h.isSeenElsewhere(holder, q)
	for _, l := range h.links {
		isSeen := elsewhere && bytes.Equal(l.linkAddr, q.Seen.LinkAddr)
		if isSeen || l.holds(q.Local.Addr()) {
			in = in.with(l)
		}
	}
	for _, l := range h.segment(holder, q.Local.Addr(), q.Seen.Subnets)[1:] {
		claims, err := h.claims(l, q.Local.Addr(), q.Peer.Addr())
		if err != nil {
			return nil, err
		}
		if claims {
			in = in.with(l)
		}
	}
	return in, nil
}

// isSeenElsewhere reports whether the peer sends to the link address of another port than holder's.
func (h *Host) isSeenElsewhere(holder *link, q EndQuery) bool {
	hasIt := func(l *link) bool { return bytes.Equal(l.linkAddr, q.Seen.LinkAddr) }
	if len(q.Seen.LinkAddr) == 0 || hasIt(holder) {
		return false
	}
	return slices.ContainsFunc(h.links, func(l *link) bool { return hasIt(l) && h.usesOtherPort(l, holder) })
}

// describeEnd lists the hardware beneath c, and the labels that cover it.
func (h *Host) describeEnd(c crossing, q EndQuery) verbs.End {
	var out, in underlay
	for _, l := range c.out {
		out.add(h.beneath(l))
	}
	for _, l := range c.in {
		in.add(h.beneath(l))
	}
	both := out
	both.add(in)
	end := verbs.End{Components: both.components()}
	if !both.incomplete {
		end.Limits = slices.Concat(out.limits(false), in.limits(true))
	}
	add := func(c qos.Component) {
		if !slices.Contains(end.Components, c) {
			end.Components = append(end.Components, c)
		}
	}
	for _, gateway := range c.gateways {
		add(gatewayComponent(gateway))
	}
	for _, l := range slices.Concat(c.in, c.out) {
		for _, label := range q.Labels {
			if part, covered := h.labelOn(l, label, q.Local.Addr()); covered {
				add(part)
			}
		}
	}
	return end
}

// labelOn returns label's component if it covers l, which carries packets for the address local.
func (h *Host) labelOn(l *link, label qos.Label, local netip.Addr) (qos.Component, bool) {
	addrs := []netip.Addr{local}
	if !l.holds(local) {
		for _, p := range l.addrs {
			addrs = append(addrs, p.Addr())
		}
	}
	for _, name := range append([]string{l.name}, h.beneath(l).ports...) {
		for _, addr := range addrs {
			if part, covered := label.Component(qos.Local, addr, name); covered {
				return part, true
			}
		}
	}
	return qos.Component{}, false
}

// limits returns a limit for each port and for each PCIe link whose rate is known.
func (u underlay) limits(inbound bool) []provider.Limit {
	var limits []provider.Limit
	for _, c := range u.components() {
		limit := provider.Limit{Component: c, Return: inbound}
		if rate := u.rates[c]; rate > 0 {
			limit.Rate = qos.Figure[qos.Rate]{Value: rate, Source: qos.Reported}
		}
		if c.Kind == qos.Port || limit.Rate.Known() {
			limits = append(limits, limit)
		}
	}
	return limits
}
