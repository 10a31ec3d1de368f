package netinfo

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A route is the system's answer to how a peer is reached.
type route struct {
	link            *link
	source, gateway netip.Addr
	// mtu is the route's own limit, or zero.
	mtu int
	// own means that the peer is this host.
	own bool
}

type routeKey struct{ Local, Remote netip.Addr }

var routeCache cache[routeKey, route]

// Route returns the path that the system would choose, with its figures unknown
// and with Device naming the interface. For a peer on this host, the interface
// is the one that holds the source address. No route is [verbs.ErrUnreachable],
// and a source address that the host lacks is [verbs.ErrNoDevice].
func Route(p provider.Provider, q verbs.Query) (provider.Path, error) {
	r, err := systemRoute(q.Local, q.Remote.Addr())
	if err != nil {
		return provider.Path{}, err
	}
	return r.path(p, q.Remote), nil
}

func systemRoute(local, remote netip.Addr) (route, error) {
	if local.IsUnspecified() {
		local = netip.Addr{}
	}
	return routeCache.get(routeKey{local, remote}, func() (route, error) {
		if !remote.IsValid() || remote.IsMulticast() {
			return route{}, fmt.Errorf("%w: %v is not the address of one host", verbs.ErrUnreachable, remote)
		}
		if local.IsValid() {
			if local.Is4() != remote.Is4() {
				return route{}, fmt.Errorf("%w: %v and %v are of different families", verbs.ErrUnreachable, local, remote)
			}
			if _, err := holder(local); err != nil {
				return route{}, err
			}
		}
		r, err := lookUp(local, remote, nil)
		if err != nil {
			return route{}, fmt.Errorf("%w: no route to %v: %v", verbs.ErrUnreachable, remote, err) //nolint:errorlint // the errno must not be matched
		}
		if r.own {
			r.link, err = holder(r.source)
		}
		return r, err
	})
}

func (r route) path(p provider.Provider, remote netip.AddrPort) provider.Path {
	return provider.Path{
		Provider: p, Device: r.link.name, Port: 1, Interface: r.link.name,
		Local: r.source, Remote: remote,
		Ethernet: &provider.EthernetPath{Gateway: r.gateway, VLAN: r.link.vlan, FlowLabels: r.source.Is6() && runtime.GOOS == "linux"},
	}
}

// Paths returns the path of [Route], then one for every other source address
// whose own interface has a route to the peer. A socket follows one of those
// only if it is bound to the interface: see [Pin].
//
// MTU is the largest IP packet, from which the provider takes its headers, and
// Bandwidth is the speed of the local port.
func Paths(p provider.Provider, q verbs.Query) ([]provider.Path, error) {
	remote := q.Remote.Addr()
	first, firstErr := systemRoute(q.Local, remote)
	ls, err := readLinks()
	if err != nil {
		return nil, err
	}
	var routes []route
	if firstErr == nil {
		routes = append(routes, first)
	}
	if !first.own && remote.IsValid() && !remote.IsMulticast() {
		for _, r := range ls.otherRoutes(q.Local, remote) {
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
func (ls links) otherRoutes(local, remote netip.Addr) []route {
	var routes []route
	for _, l := range ls {
		if !l.inZone(remote.Zone()) {
			continue
		}
		for _, prefix := range l.addrs {
			source := l.addr(prefix)
			wanted := !local.IsValid() || local.IsUnspecified() || local.WithZone("") == prefix.Addr()
			if !wanted || source.Is4() != remote.Is4() || source.IsLoopback() ||
				source.IsLinkLocalUnicast() != remote.IsLinkLocalUnicast() {
				continue
			}
			// An address on a link that leads nowhere is announced by a routing
			// protocol, and leaves by whatever link the system chooses.
			via := l
			if l.loopback || l.kind == "dummy" {
				via = nil
			}
			if r, err := lookUp(source, remote, via); err == nil {
				routes = append(routes, r)
			}
		}
	}
	return routes
}

// describe adds to path all that the host knows about the route.
func (ls links) describe(path *provider.Path, r route, inspect inspector) {
	l := r.link
	if now := ls.byIndex(l.index); now != nil {
		l = now
	}
	path.MTU = qos.Figure[int]{Value: l.mtu, Source: qos.Reported}
	if r.mtu > 0 {
		path.MTU.Value = min(l.mtu, r.mtu)
	}
	if r.own {
		path.Notes = append(path.Notes, "the peer is on this host")
		return
	}
	if !l.up {
		path.Reachable = qos.Figure[bool]{Source: qos.Reported}
		path.Err = fmt.Errorf("%w: %s has no carrier", verbs.ErrUnreachable, l.name)
	}
	base := ls.beneath(l, inspect)
	if base.rate > 0 {
		path.Bandwidth = qos.Figure[qos.Rate]{Value: base.rate, Source: qos.Reported}
	}
	// Answers come back to the interface that holds the source address.
	if back := ls.find(func(l *link) bool { return l.holds(r.source) }); back != nil && back != l && !back.loopback && back.kind != "dummy" {
		base.add(ls.beneath(back, inspect))
	}
	path.Ethernet.VLAN, path.Ethernet.Ports = base.vlan, slices.Clone(base.ports)
	path.Notes = append(path.Notes, base.notes...)
	path.Components = base.components()
	if r.gateway.IsValid() {
		// It is on the local side: what lies beyond it stays unknown.
		path.Components = append(path.Components,
			qos.Component{Kind: qos.Switch, Side: qos.Local, Name: "gateway " + r.gateway.String(), Source: qos.Reported})
	}
}

// Components returns the ports and adapters beneath the interface that holds a
// local address, as far as they are known.
func Components(addr netip.Addr) ([]qos.Component, error) {
	l, err := holder(addr)
	if err != nil {
		return nil, err
	}
	ls, err := linkCache.get(struct{}{}, readLinks)
	if err != nil {
		return nil, err
	}
	return ls.beneath(l, inspect).components(), nil
}

// Detour reports whether path leaves by another interface than the system would
// choose for its source address. If that address or the interface has gone, the
// error is [verbs.ErrStalePath].
func Detour(path provider.Path) (bool, error) {
	if path.Interface == "" || !path.Local.IsValid() {
		return false, nil
	}
	r, err := systemRoute(path.Local, path.Remote.Addr())
	if err == nil && (r.own || r.link.name == path.Interface) {
		return false, nil
	}
	if !errors.Is(err, verbs.ErrNoDevice) {
		_, err = LinkMTU(path.Interface)
	}
	if errors.Is(err, verbs.ErrNoDevice) {
		return false, fmt.Errorf("%w: this host no longer has %v on %q", verbs.ErrStalePath, path.Local, path.Interface)
	}
	return err == nil, err
}
