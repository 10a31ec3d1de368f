package udplink

import (
	"context"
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
	detour, err := netinfo.Detour(path)
	var index uint32
	if detour {
		index, err = interfaceIndex(path.Interface)
	}
	if err != nil {
		return softib.Route{}, err
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed.Load() {
		return softib.Route{}, net.ErrClosed
	}
	route := softib.Route{
		Addr:         p.withZone(remote),
		TrafficClass: class.TrafficClass(),
		FlowLabel:    path.FlowLabel & ib.MaxFlowLabel,
	}
	if _, ok := p.socketForLocked(route.FlowLabel); !ok {
		route.FlowLabel = 0
	}
	delete(p.egressInterfaces, route.Addr)
	if detour {
		p.egressInterfaces[route.Addr] = int32(index)
	}
	return route, nil
}

func interfaceIndex(name string) (uint32, error) {
	link, err := net.InterfaceByName(name)
	if err != nil {
		return 0, fmt.Errorf("%w: there is no interface %q", verbs.ErrStalePath, name)
	}
	return uint32(link.Index), nil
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
	p.mu.Lock()
	ifIndex := p.egressInterfaces[route.Addr]
	p.mu.Unlock()
	if mtu := p.routeMTU(route.Addr, ifIndex); mtu != 0 {
		path.MTU = qos.Figure[int]{Value: mtu, Source: qos.Reported}
	}
	return path
}

// routeMTU returns the path MTU to remote, or 0 if there is no route. It asks the kernel,
// which knows the link, the route and what routers have reported, and sends nothing.
// ifIndex is the interface to leave by, or 0 for the kernel's choice.
func (p *port) routeMTU(remote netip.Addr, ifIndex int32) int {
	if p.addr.IsLoopback() {
		return p.info.MTU
	}
	s, err := p.bind(0)
	if err != nil {
		return p.info.MTU
	}
	defer unix.Close(s.fd)
	if ifIndex != 0 {
		// If this fails, the result is the MTU of the usual route.
		_ = setOption(s.fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, int(ifIndex))
	}
	if err := unix.Connect(s.fd, p.sockaddr(remote, ib.UDPPort)); err != nil {
		return 0
	}
	mtu, err := unix.GetsockoptInt(s.fd, p.ipLevel(), p.byFamily(unix.IP_MTU, unix.IPV6_MTU))
	if err != nil {
		return 0
	}
	return pathMTU(mtu)
}
