package dial

import (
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
// it prefers IPv4, as package net does. An empty host gives the unspecified address.
func LookupLocal(ctx context.Context, address string) (netip.AddrPort, error) {
	addrs, err := lookup(ctx, nil, nil, address)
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
func lookupRemote(ctx context.Context, r *net.Resolver, trace verbs.Trace, address string) ([]netip.AddrPort, error) {
	if address == "" {
		return nil, &net.AddrError{Err: "missing address"}
	}
	addrs, err := lookup(ctx, r, trace, address)
	if err != nil {
		return nil, err
	}
	first := addrs[0]
	if !first.Addr().IsUnspecified() {
		return addrs, nil
	}
	return withPort(loopbacksFor(first.Addr()), first.Port()), nil
}

// loopbacksFor returns the addresses that an unspecified address stands for in a dial.
func loopbacksFor(unspecified netip.Addr) []netip.Addr {
	if unspecified.Is4() {
		return []netip.Addr{ipv4Loopback}
	}
	return []netip.Addr{ipv4Loopback, netip.IPv6Loopback()}
}

// LookupPeer resolves an address whose paths are to be listed. It returns at most
// limit of the host's addresses, in the resolver's order, followed by extra. An
// empty or unspecified host means this host, as in a dial.
func LookupPeer(
	ctx context.Context, r *net.Resolver, address string, limit int, extra []netip.Addr,
) ([]netip.AddrPort, error) {
	host, port, err := splitAddress(ctx, r, address)
	if err != nil {
		return nil, err
	}
	var ips []netip.Addr
	if host == "" {
		ips = []netip.Addr{netip.IPv6Unspecified()}
	} else if literal, err := netip.ParseAddr(host); err == nil {
		ips = []netip.Addr{literal}
	} else {
		ips, err = lookupHost(ctx, r, nil, host)
		if err != nil {
			return nil, err
		}
	}
	var peers []netip.Addr
	for _, ip := range slices.Concat(ips[:min(len(ips), limit)], extra) {
		if ip.Unmap().IsUnspecified() {
			peers = append(peers, loopbacksFor(ip.Unmap())...)
		} else {
			peers = append(peers, ip)
		}
	}
	return withPort(peers, port), nil
}

// lookup resolves address as package net would for TCP, and returns at least one
// result. An empty host gives the unspecified address.
func lookup(ctx context.Context, r *net.Resolver, trace verbs.Trace, address string) ([]netip.AddrPort, error) {
	if addr, err := netip.ParseAddrPort(address); err == nil {
		return []netip.AddrPort{netip.AddrPortFrom(addr.Addr().Unmap(), addr.Port())}, nil
	}
	if address == "" {
		address = ":"
	}
	host, port, err := splitAddress(ctx, r, address)
	if err != nil {
		return nil, err
	}
	ips := []netip.Addr{netip.IPv6Unspecified()}
	if host != "" {
		ips, err = lookupHost(ctx, r, trace, host)
		if err != nil {
			return nil, err
		}
	}
	addrs := alternateFamilies(withPort(ips, port))
	return addrs[:min(len(addrs), maxAddrs)], nil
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
func lookupHost(ctx context.Context, r *net.Resolver, trace verbs.Trace, host string) (ips []netip.Addr, err error) {
	// Run returns the error wrapped with its stage. The unwrapped one is returned
	// instead, because net.OpError must see the resolver's Timeout method.
	_ = trace.Run(verbs.StageLookup, func() error {
		ips, err = r.LookupNetIP(ctx, "ip", host)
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
