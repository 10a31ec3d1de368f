package listen

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A target is a provider and an address that should have a socket.
type target struct {
	provider verbs.Provider
	addr     netip.Addr // unspecified for a wildcard socket
	err      error      // why there is no socket
	// refused means that the provider lists addr, but has no device that can bind it.
	refused bool
}

func (t *target) samePlace(other target) bool {
	return t.provider == other.provider && t.addr == other.addr
}

// ownsAddresses reports whether p can bind only the addresses of its devices, and
// displaces later providers of its network from those that it can bind.
func ownsAddresses(p verbs.Provider) bool { return p.Backend() == provider.Adapter }

// planTargets lists what should be bound now in order to listen on want, given what is.
// A provider that has nothing to bind appears once, with the reason. complete is false
// if some provider's addresses could not be listed. It then keeps those that it has.
// tcpHolder, if not nil, displaces the adapters of its network, and is not displaced by them.
func planTargets(
	providers []verbs.Provider, want netip.Addr, family verbs.Family, tcpHolder verbs.Provider, current []target,
) (targets []target, complete bool) {
	complete = true
	owned := make(map[string][]netip.Addr) // by network
	for _, p := range providers {
		taken := owned[p.Network()]
		// A wildcard socket would cover the addresses that are taken.
		addrs, err := bindableAddrs(p, want, family, len(taken) == 0)
		if tcpHolder != nil && displaces(tcpHolder, p) && len(addrs) > 0 {
			targets = append(targets, target{provider: p, addr: want, err: errPortIsTCPs, refused: true})
			continue
		}
		if isFailure(err) {
			complete = false
			addrs = addrsOf(current, p, func(t target) bool { return t.err == nil })
		}
		refused := addrsOf(current, p, func(t target) bool { return t.refused })
		before := len(targets)
		for _, addr := range addrs {
			if slices.Contains(taken, addr) {
				continue
			}
			targets = append(targets, target{provider: p, addr: addr})
			if ownsAddresses(p) && !slices.Contains(refused, addr) {
				owned[p.Network()] = append(owned[p.Network()], addr)
			}
		}
		if len(targets) > before {
			continue
		}
		if err == nil {
			err = fmt.Errorf("%w that has the address to itself", verbs.ErrNoDevice)
		}
		targets = append(targets, target{provider: p, addr: want, err: verbs.ExplainShortage(err)})
	}
	return targets, complete
}

// addrsOf returns the addresses of those of p's targets that match.
func addrsOf(targets []target, p verbs.Provider, match func(target) bool) []netip.Addr {
	var addrs []netip.Addr
	for _, t := range targets {
		if t.provider == p && match(t) {
			addrs = append(addrs, t.addr)
		}
	}
	return addrs
}

// bindableAddrs returns the addresses that p must bind in order to listen on want.
func bindableAddrs(p verbs.Provider, want netip.Addr, family verbs.Family, wildcardAllowed bool) ([]netip.Addr, error) {
	if want.IsUnspecified() {
		if wildcardAllowed && p.Traits().Wildcard {
			return []netip.Addr{want}, nil
		}
	} else if !ownsAddresses(p) {
		return []netip.Addr{want}, nil
	}

	devices, err := p.Devices()
	var all, matching []netip.Addr
	for _, d := range devices {
		for _, addr := range d.Addrs {
			all = append(all, addr)
			matches := addr == want || (want.IsUnspecified() && family.Has(addr) && !lacksZone(addr))
			if matches && !slices.Contains(matching, addr) {
				matching = append(matching, addr)
			}
		}
	}
	switch {
	case err != nil || len(matching) > 0:
	case want.IsUnspecified() && family != verbs.AnyFamily:
		err = fmt.Errorf("%w has an IPv%s address in this network namespace", verbs.ErrNoDevice, family)
	case want.IsUnspecified():
		err = fmt.Errorf("%w has an address in this network namespace", verbs.ErrNoDevice)
	case len(all) == 0:
		err = fmt.Errorf("%w has the address %v, or any other", verbs.ErrNoDevice, want)
	default:
		err = fmt.Errorf("%w has the address %v; those that one has are %v", verbs.ErrNoDevice, want, all)
	}
	return matching, err
}

// lacksZone reports whether addr is IPv6 link-local and names no interface, in
// which case it cannot be bound.
func lacksZone(addr netip.Addr) bool {
	return addr.Is6() && addr.IsLinkLocalUnicast() && addr.Zone() == ""
}
