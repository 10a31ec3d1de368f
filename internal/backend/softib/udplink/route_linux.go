package udplink

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

func (p *port) Resolve(_ context.Context, path provider.Path, class qos.Class) (softib.Route, error) {
	remote := path.Remote.Addr()
	if remote.BitLen() != p.addr.BitLen() {
		return softib.Route{}, fmt.Errorf("%w: %v and %v are of different families",
			verbs.ErrUnreachable, p.addr, remote)
	}
	if err := p.checkAdapter(remote); err != nil {
		return softib.Route{}, err
	}
	detour, err := netinfo.Detour(path)
	var index uint32
	if detour {
		index, err = interfaceIndex(path.Interface)
	}
	if err != nil {
		return softib.Route{}, verbs.ExplainShortage(err)
	}
	level := serviceLevel(path.Interface, class.TrafficClass())

	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed.Load() {
		return softib.Route{}, net.ErrClosed
	}
	route := softib.Route{
		Addr:         p.withZone(remote),
		TrafficClass: class.TrafficClass(),
		ServiceLevel: level,
		FlowLabel:    path.FlowLabel & ib.MaxFlowLabel,
		Interface:    int32(index),
	}
	if _, ok := p.socketForLocked(route.FlowLabel); !ok {
		route.FlowLabel = 0
	}
	return route, nil
}

// serviceLevel returns the service level for a request, which the peer's adapter puts in its
// VLAN tags. Like Linux (iboe_tos_to_sl), it takes the priority that our own tags have.
func serviceLevel(iface string, trafficClass uint8) uint8 {
	// Linux gives a packet its priority by the old "low delay" and "throughput" bits.
	const bestEffort, bulk, interactiveBulk, interactive = 0, 2, 4, 6
	priority := [4]int{bestEffort, bulk, interactive, interactiveBulk}[trafficClass>>3&3]
	level, _ := netinfo.VLANPriority(iface, priority) // What cannot be found out stays 0.
	return level
}

// interfaceIndex returns the index of an interface that a path or an address names.
func interfaceIndex(name string) (uint32, error) {
	index, err := netinfo.Index(name)
	if errors.Is(err, verbs.ErrNoDevice) {
		return 0, fmt.Errorf("%w: there is no interface %q", verbs.ErrStalePath, name)
	}
	return uint32(index), err
}

// withZone gives a link-local peer the port's zone, so that its addresses compare equal.
func (p *port) withZone(addr netip.Addr) netip.Addr {
	if p.scopeID != 0 && addr.IsLinkLocalUnicast() {
		return addr.WithZone(p.addr.Zone())
	}
	return addr
}

func (p *port) Describe(route softib.Route) provider.Path {
	path, err := netinfo.Route(nil, verbs.Query{Local: p.addr, Remote: netip.AddrPortFrom(route.Addr, ib.UDPPort)})
	if err != nil {
		path = provider.Path{Ethernet: new(provider.EthernetPath)}
	}
	path.Ethernet.FlowLabels = true
	if mtu, _ := p.routeMTU(route.Addr, route.Interface); mtu != 0 { // Diagnose reports the error.
		path.MTU = qos.Figure[int]{Value: mtu, Source: qos.Reported}
	}
	return path
}

// routeMTU returns the path MTU to remote, or why the kernel would not send there. It asks
// the kernel, which knows the link, the route and what routers have reported, and sends
// nothing. If it cannot ask, it returns the port's MTU. ifIndex is the interface to leave
// by, or 0 for the kernel's choice.
func (p *port) routeMTU(remote netip.Addr, ifIndex int32) (int, error) {
	if p.addr.IsLoopback() && remote.IsLoopback() {
		return p.info.MTU, nil
	}
	s, err := p.bind(0)
	if err != nil {
		return p.info.MTU, nil
	}
	defer unix.Close(s.fd)
	// Before Linux 5.7 this needs a privilege. The usual route then has to serve, if there is one.
	wrongRoute := ifIndex != 0 && setOption(s.fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, int(ifIndex)) != nil
	err = unix.Connect(s.fd, p.sockaddr(remote, ib.UDPPort))
	if err != nil && !wrongRoute {
		return 0, err
	}
	mtu, err := unix.GetsockoptInt(s.fd, p.ipLevel(), p.byFamily(unix.IP_MTU, unix.IPV6_MTU))
	if err != nil {
		return p.info.MTU, nil
	}
	return pathMTU(mtu), nil
}
