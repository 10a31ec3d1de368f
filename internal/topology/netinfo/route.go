package netinfo

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"slices"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A route says how the system reaches a peer.
type route struct {
	link            *link
	source, gateway netip.Addr
	// mtu is the route's own limit, or zero.
	mtu int
	// toSelf means that the peer is this host.
	toSelf bool
}

// Route returns the path that the system would choose, with its figures unknown
// and with Device naming the interface. For a peer on this host, the interface
// is the one that holds the source address. If there is no route, the error is
// [verbs.ErrUnreachable]. If the host lacks the source address, it is
// [verbs.ErrNoDevice]. Any other error means that the system could not be asked.
func Route(p provider.Provider, q verbs.Query) (provider.Path, error) {
	r, err := cachedRoute(q.Local, q.Remote.Addr())
	if err != nil {
		return provider.Path{}, err
	}
	return r.path(p, q.Remote), nil
}

// RouteOrSocket is [Route] for a provider whose packets leave by an ordinary socket. That
// may have a route where the look-up finds none, as when a rule selects by protocol or port.
// source then says whether to try, and from which address, if it knows. The path has only
// its addresses.
func RouteOrSocket(p provider.Provider, q verbs.Query, source func() (netip.Addr, bool)) (provider.Path, error) {
	path, err := Route(p, q)
	remote := q.Remote.Addr()
	if err == nil || !remote.IsValid() || remote.IsMulticast() {
		return path, err
	}
	local, ok := source()
	if !ok || (local.IsValid() && local.Is4() != remote.Is4()) {
		return provider.Path{}, err
	}
	return provider.Path{Provider: p, Local: local, Remote: q.Remote}, nil
}

// findRoute asks the system for its route to remote. If local is valid, that is the
// source address.
func findRoute(local, remote netip.Addr) (route, error) {
	if !remote.IsValid() || remote.IsMulticast() {
		return route{}, fmt.Errorf("%w: %v is not the address of one host", verbs.ErrUnreachable, remote)
	}
	if local.IsValid() {
		if local.Is4() != remote.Is4() {
			return route{}, fmt.Errorf("%w: %v and %v are of different families", verbs.ErrUnreachable, local, remote)
		}
		if _, err := linkWithAddr(local); err != nil {
			return route{}, err
		}
	}
	r, err := lookUp(local, remote, nil)
	if err == nil && r.toSelf {
		r.link, err = linkWithAddr(r.source)
	}
	return r, err
}

// noRoute is the error for a peer that the system says it cannot reach.
func noRoute(remote netip.Addr, cause error) error {
	//nolint:errorlint // the errno must not be matched
	return fmt.Errorf("%w: no route to %v: %v", verbs.ErrUnreachable, remote, cause)
}

// isShortage reports whether a query failed for lack of descriptors, memory or
// ephemeral ports. Such a failure says nothing about the network.
func isShortage(err error) bool {
	shortages := []error{syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM, syscall.ENOBUFS, syscall.EAGAIN}
	return slices.ContainsFunc(shortages, func(shortage error) bool { return errors.Is(err, shortage) })
}

// path returns r as a path without figures.
func (r route) path(p provider.Provider, remote netip.AddrPort) provider.Path {
	return provider.Path{
		Provider:  p,
		Device:    r.link.name,
		Port:      1,
		Interface: r.link.name,
		Local:     r.source,
		Remote:    remote,
		Ethernet: &provider.EthernetPath{
			Gateway:    r.gateway,
			VLAN:       r.link.vlan,
			FlowLabels: r.source.Is6() && runtime.GOOS == "linux",
		},
	}
}

// Paths returns the path of [Route], then one for every other source address
// whose own interface has a route to the peer. A socket follows one of those
// only if it is bound to the interface: see [Pin].
//
// MTU is the largest IP packet, from which the provider subtracts its headers.
// Bandwidth is the speed of the local port.
func Paths(p provider.Provider, q verbs.Query) ([]provider.Path, error) {
	remote := q.Remote.Addr()
	first, firstErr := cachedRoute(q.Local, remote)
	if isShortage(firstErr) {
		return nil, firstErr
	}
	ls, err := readLinks()
	if err != nil {
		return nil, err
	}
	var routes []route
	if firstErr == nil {
		routes = append(routes, first)
	}
	if !first.toSelf && remote.IsValid() && !remote.IsMulticast() {
		others, err := ls.otherRoutes(q.Local, remote)
		if err != nil {
			return nil, err
		}
		for _, r := range others {
			if firstErr != nil || r.source != first.source || r.link.index != first.link.index {
				routes = append(routes, r)
			}
		}
	}
	if len(routes) == 0 {
		return nil, firstErr
	}
	paths := make([]provider.Path, len(routes))
	for i, r := range routes {
		paths[i] = r.path(p, q.Remote)
		ls.describe(&paths[i], r, inspect)
	}
	return paths, nil
}

// otherRoutes asks for a route from each address that could be the source.
func (ls links) otherRoutes(local, remote netip.Addr) ([]route, error) {
	var routes []route
	for _, l := range ls {
		if !l.inZone(remote.Zone()) {
			continue
		}
		for _, prefix := range l.addrs {
			source := l.addr(prefix)
			wanted := !local.IsValid() || local.IsUnspecified() || local.WithZone("") == prefix.Addr()
			sameFamily := source.Is4() == remote.Is4()
			sameScope := source.IsLinkLocalUnicast() == remote.IsLinkLocalUnicast()
			if !wanted || !sameFamily || !sameScope || source.IsLoopback() {
				continue
			}
			// An address on a loopback or dummy link is announced by a routing
			// protocol. Its packets leave by whatever link the system chooses.
			via := l
			if l.isPortless() {
				via = nil
			}
			r, err := lookUp(source, remote, via)
			if isShortage(err) {
				return nil, fmt.Errorf("look up the routes to %v: %w", remote, err)
			}
			if err == nil {
				routes = append(routes, r)
			}
		}
	}
	return routes, nil
}

// describe adds to path all that the host knows about the route.
func (ls links) describe(path *provider.Path, r route, inspect inspector) {
	l := r.link
	if current := ls.byIndex(l.index); current != nil {
		l = current
	}
	path.MTU = qos.Figure[int]{Value: l.mtu, Source: qos.Reported}
	if r.mtu > 0 {
		path.MTU.Value = min(l.mtu, r.mtu)
	}
	if r.toSelf {
		path.Notes = append(path.Notes, "the peer is on this host")
		return
	}
	if !l.up {
		path.Reachable = qos.Figure[bool]{Source: qos.Reported}
		path.Err = fmt.Errorf("%w: %s has no carrier", verbs.ErrUnreachable, l.name)
	}
	lower := ls.beneath(l, inspect)
	if lower.rate > 0 {
		path.Bandwidth = qos.Figure[qos.Rate]{Value: lower.rate, Source: qos.Reported}
	}
	path.NUMANode = lower.node
	// The peer's packets arrive on the interface that holds the source address.
	inbound := ls.holding(r.source)
	if inbound != nil && inbound != l && !inbound.isPortless() {
		lower.add(ls.beneath(inbound, inspect))
	}
	path.Ethernet.VLAN = lower.vlan
	path.Ethernet.Ports = slices.Clone(lower.ports)
	path.Notes = append(path.Notes, lower.notes...)
	path.Components = lower.components()
	if r.gateway.IsValid() {
		path.Components = append(path.Components, gatewayComponent(r.gateway))
	}
}

// gatewayComponent returns a gateway as a switch. It counts as local, because the fabric
// beyond it is unknown.
func gatewayComponent(gateway netip.Addr) qos.Component {
	return reported(qos.Switch, "gateway "+gateway.String())
}

// Components returns the ports and adapters beneath the interface that holds a
// local address, as far as they are known.
func Components(addr netip.Addr) ([]qos.Component, error) {
	l, err := linkWithAddr(addr)
	if err != nil {
		return nil, err
	}
	ls, err := cachedLinks()
	if err != nil {
		return nil, err
	}
	return ls.beneath(l, inspect).components(), nil
}

// Detour reports whether path leaves by an interface that the system would not
// choose for its source address. If that address or the interface has gone, the
// error is [verbs.ErrStalePath].
func Detour(path provider.Path) (bool, error) {
	if path.Interface == "" || !path.Local.IsValid() {
		return false, nil
	}
	r, err := cachedRoute(path.Local, path.Remote.Addr())
	if err == nil && (r.toSelf || r.link.name == path.Interface) {
		return false, nil
	}
	if err == nil || errors.Is(err, verbs.ErrUnreachable) {
		_, err = LinkMTU(path.Interface)
	}
	if errors.Is(err, verbs.ErrNoDevice) {
		return false, fmt.Errorf("%w: this host no longer has %v on %q", verbs.ErrStalePath, path.Local, path.Interface)
	}
	return err == nil, err
}
