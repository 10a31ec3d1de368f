package netinfo

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// netlinkLookUp asks the kernel for a route, through via unless that is nil.
func netlinkLookUp(local, remote netip.Addr, via *link) (route, error) {
	if zone := remote.Zone(); via == nil && zone != "" {
		var err error
		via, err = findLink(func(l *link) bool { return l.inZone(zone) })
		if err != nil {
			return route{}, err
		}
		if via == nil {
			return route{}, noRoute(remote, fmt.Errorf("there is no interface %q", zone))
		}
	}
	if remote.IsUnspecified() && remote.Is6() {
		remote = netip.IPv6Loopback()
	}
	opts := netlink.RouteGetOptions{SrcAddr: local.AsSlice()}
	if via != nil {
		opts.OifIndex = via.index
		if remote.Is4() {
			// If the interface has no route, IPv4 assumes that the peer is on the
			// link. Asking for the routing table's entry makes it fail instead.
			entry := opts
			entry.FIBMatch = true
			if _, err := netlink.RouteGetWithOptions(remote.AsSlice(), &entry); err != nil {
				return route{}, err
			}
		} else {
			// With a source address, IPv6 takes the interface only as a preference.
			// If it picks another, ask again without the source.
			r, err := getRoute(local, remote, opts)
			if err == nil && (r.toSelf || r.link.index == via.index) {
				return r, nil
			}
			opts.SrcAddr = nil
		}
	}
	r, err := getRoute(local, remote, opts)
	if err == nil && via != nil && !r.toSelf && r.link.index != via.index {
		return route{}, syscall.ENETUNREACH
	}
	return r, err
}

// getRoute makes one route query, and converts its answer.
func getRoute(local, remote netip.Addr, opts netlink.RouteGetOptions) (route, error) {
	answers, err := netlink.RouteGetWithOptions(remote.AsSlice(), &opts)
	if err != nil {
		return route{}, err
	}
	if len(answers) == 0 || (answers[0].Type != unix.RTN_UNICAST && answers[0].Type != unix.RTN_LOCAL) {
		return route{}, noRoute(remote, errors.New("it is not the address of one host"))
	}
	a := answers[0]
	r := route{source: local, gateway: toAddr(a.Gw), mtu: a.MTU, toSelf: a.Type == unix.RTN_LOCAL}
	if via, ok := a.Via.(*netlink.Via); ok {
		r.gateway = toAddr(via.Addr)
	}
	r.link, err = findLink(func(l *link) bool { return l.index == a.LinkIndex })
	if r.link == nil {
		return route{}, cmp.Or[error](err, syscall.ENODEV)
	}
	if !local.IsValid() {
		r.source = toAddr(a.Src)
	}
	if !r.source.IsValid() {
		return route{}, fmt.Errorf("%s has no address to send from", r.link.name)
	}
	if r.source.Is6() && r.source.IsLinkLocalUnicast() && r.source.Zone() == "" {
		r.source = r.source.WithZone(r.link.name)
		if r.toSelf {
			r.source = r.source.WithZone(remote.Zone())
		}
	}
	if r.gateway.Is6() && r.gateway.IsLinkLocalUnicast() {
		r.gateway = r.gateway.WithZone(r.link.name)
	}
	return r, nil
}

// isRoutedToSelf reports whether the routing table delivers packets for addr to this host.
func isRoutedToSelf(addr netip.Addr) (bool, error) {
	if !addr.IsGlobalUnicast() {
		return false, nil
	}
	answers, err := netlink.RouteGet(addr.AsSlice())
	if isShortage(err) {
		return false, fmt.Errorf("look up the route to %v: %w", addr, err)
	}
	return len(answers) > 0 && answers[0].Type == unix.RTN_LOCAL, nil
}
