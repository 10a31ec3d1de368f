package dial

import (
	"cmp"
	"context"
	"net"
	"net/netip"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// maxAddrs is how many of a host name's addresses a dial tries.
const maxAddrs = 16

var ipv4Loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// NormalizeSource returns the form in which providers expect a source address:
// unmapped, and the zero Addr if any source will do.
func NormalizeSource(source netip.Addr) netip.Addr {
	source = source.Unmap()
	if source.IsUnspecified() {
		return netip.Addr{}
	}
	return source
}

// CanReach reports whether a normalized source is of remote's address family, or
// is unset.
func CanReach(source, remote netip.Addr) bool {
	return !source.IsValid() || source.Is4() == remote.Is4()
}

// LookupLocal resolves an address to listen on. A listener takes one address, so
// it prefers IPv4, as package net does. An empty host gives the family's wildcard.
func LookupLocal(ctx context.Context, family verbs.Family, address string) (netip.AddrPort, error) {
	addrs, err := lookup(ctx, nil, nil, family, cmp.Or(address, ":"))
	if err != nil {
		return netip.AddrPort{}, err
	}
	for _, addr := range addrs {
		if addr.Addr().Is4() {
			return addr, nil
		}
	}
	return addrs[0], nil
}

// lookupRemote resolves an address to dial, in the order in which to try the
// results. An empty or unspecified host means this host.
func lookupRemote(
	ctx context.Context, r *net.Resolver, trace verbs.Trace, family verbs.Family, address string,
) ([]netip.AddrPort, error) {
	if address == "" {
		return nil, &net.AddrError{Err: "missing address"}
	}
	addrs, err := lookup(ctx, r, trace, family, address)
	if err != nil {
		return nil, err
	}
	first := addrs[0]
	if first.Addr().IsUnspecified() {
		return withPort(loopbacksFor(first.Addr(), family), first.Port()), nil
	}
	addrs = alternateFamilies(addrs)
	return addrs[:min(len(addrs), maxAddrs)], nil
}

// loopbacksFor returns the addresses that an unspecified address stands for in a dial.
func loopbacksFor(unspecified netip.Addr, family verbs.Family) []netip.Addr {
	switch {
	case unspecified.Is4(), family == verbs.IPv4:
		return []netip.Addr{ipv4Loopback}
	case family == verbs.IPv6:
		return []netip.Addr{netip.IPv6Loopback()}
	}
	return []netip.Addr{ipv4Loopback, netip.IPv6Loopback()}
}

// LookupPeer resolves an address whose paths are to be listed. It returns at most
// limit of the host's addresses, in the resolver's order, followed by those of extra
// that are of the family. An empty or unspecified host means this host, as in a dial.
func LookupPeer(
	ctx context.Context, r *net.Resolver, family verbs.Family, address string, limit int, extra []netip.Addr,
) ([]netip.AddrPort, error) {
	addrs, err := lookup(ctx, r, nil, family, address)
	if err != nil {
		return nil, err
	}
	var peers []netip.Addr
	add := func(ip netip.Addr) {
		if ip.IsUnspecified() {
			peers = append(peers, loopbacksFor(ip, family)...)
		} else {
			peers = append(peers, ip)
		}
	}
	for _, addr := range addrs[:min(len(addrs), limit)] {
		add(addr.Addr())
	}
	for _, ip := range extra {
		if family.Has(ip) {
			add(ip.Unmap())
		}
	}
	return withPort(peers, addrs[0].Port()), nil
}

// lookup resolves address as package net would for TCP, and returns at least one
// result. An empty host gives the family's wildcard.
func lookup(
	ctx context.Context, r *net.Resolver, trace verbs.Trace, family verbs.Family, address string,
) ([]netip.AddrPort, error) {
	host, port, err := splitAddress(ctx, r, address)
	if err != nil {
		return nil, err
	}
	var ips []netip.Addr
	switch literal, notLiteral := netip.ParseAddr(host); {
	case host == "", literal == netip.IPv6Unspecified():
		ips = []netip.Addr{family.Wildcard()}
	case notLiteral != nil:
		ips, err = lookupHost(ctx, r, trace, family, host)
	case family.Has(literal):
		ips = []netip.Addr{literal}
	default:
		err = &net.AddrError{Err: "no suitable address found", Addr: host}
	}
	return withPort(ips, port), err
}

// splitAddress returns the host and the port number. Service names are TCP's.
func splitAddress(ctx context.Context, r *net.Resolver, address string) (host string, port uint16, err error) {
	host, service, err := net.SplitHostPort(address)
	if err != nil {
		return "", 0, err
	}
	number, err := r.LookupPort(ctx, "tcp", service)
	return host, uint16(number), err
}

// lookupHost asks r for host's addresses. The resolver makes concurrent lookups of
// one name share one query.
func lookupHost(
	ctx context.Context, r *net.Resolver, trace verbs.Trace, family verbs.Family, host string,
) (ips []netip.Addr, err error) {
	// Run returns the error wrapped with its stage. The unwrapped one is returned
	// instead, because net.OpError must see the resolver's Timeout method.
	_ = trace.Run(verbs.StageLookup, func() error {
		ips, err = r.LookupNetIP(ctx, "ip"+string(family), host)
		return err
	})
	return ips, err
}

// withPort pairs each of ips with port. It unmaps them and drops duplicates.
func withPort(ips []netip.Addr, port uint16) []netip.AddrPort {
	var addrs []netip.AddrPort
	for _, ip := range ips {
		addr := netip.AddrPortFrom(ip.Unmap(), port)
		if !slices.Contains(addrs, addr) {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// alternateFamilies interleaves IPv4 and IPv6 addresses as RFC 8305 does, so that
// a broken family delays a dial only once. It reuses the memory of addrs.
func alternateFamilies(addrs []netip.AddrPort) []netip.AddrPort {
	var preferred, other []netip.AddrPort
	for _, a := range addrs {
		if a.Addr().Is4() == addrs[0].Addr().Is4() {
			preferred = append(preferred, a)
		} else {
			other = append(other, a)
		}
	}
	ordered := addrs[:0]
	for i := range max(len(preferred), len(other)) {
		if i < len(preferred) {
			ordered = append(ordered, preferred[i])
		}
		if i < len(other) {
			ordered = append(ordered, other[i])
		}
	}
	return ordered
}
