package udplink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

var errUnsupported error

// maxOutlets bounds the sockets for flow labels, beyond which they take turns.
const maxOutlets = 256

// A port is the socket on port 4791 of one address, and those that send from it.
//
// Only management packets leave by the first, so that ICMP's refusals come back
// to it. Data leaves by outlets that Go's poller does not watch: it would be
// woken for every packet, to hear that there is room for another.
type port struct {
	addr   netip.Addr
	scope  uint32 // the interface of a link-local address
	buffer int
	info   softib.PortInfo

	file *os.File
	raw  syscall.RawConn
	// refused means that the socket's error queue may have something in it.
	refused atomic.Bool
	closed  atomic.Bool
	receiver

	mu      sync.Mutex
	main    outlet
	outlets map[uint16]outlet // by the source port asked for, which may be 0
	// detours has the interface for each peer that is not to be left to the system.
	detours map[netip.Addr]int32
	sender
}

// An outlet is a socket that sends.
type outlet struct {
	fd   int
	port uint16
}

func (n Network) open(addr netip.Addr) (softib.Port, error) {
	name, err := netinfo.InterfaceOf(addr)
	if err != nil {
		return nil, err
	}
	linkMTU, err := netinfo.LinkMTU(name)
	if err != nil {
		return nil, err
	}
	if pathMTU(linkMTU) == 0 {
		return nil, fmt.Errorf("%w: the MTU of %s, %d, is too small for RoCE", verbs.ErrNoDevice, name, linkMTU)
	}
	p := &port{
		addr: addr, buffer: min(cmp.Or(max(n.Buffer, 0), DefaultBuffer), math.MaxInt32),
		outlets: make(map[uint16]outlet), detours: make(map[netip.Addr]int32),
	}
	if addr.Is6() && addr.IsLinkLocalUnicast() {
		if p.scope, err = interfaceIndex(name); err != nil {
			return nil, err
		}
	}
	if p.main, err = p.bindMain(); err != nil {
		return nil, err
	}
	fd := p.main.fd
	p.file = os.NewFile(uintptr(fd), "roce")
	if err = p.configure(fd, !n.NoOffload); err != nil {
		_ = p.Close()
		return nil, err
	}
	p.info.MTU, p.info.Direct, p.info.HiddenMTU = pathMTU(linkMTU), true, !addr.IsLoopback()
	return p, nil
}

func interfaceIndex(name string) (uint32, error) {
	link, err := net.InterfaceByName(name)
	if err != nil {
		return 0, fmt.Errorf("%w: there is no interface %q", verbs.ErrStalePath, name)
	}
	return uint32(link.Index), nil
}

func (p *port) bindMain() (outlet, error) {
	o, err := p.bind(ib.UDPPort)
	// A child between fork and exec still has the socket that we last closed.
	for delay := time.Millisecond; errors.Is(err, unix.EADDRINUSE) && delay <= 8*time.Millisecond; delay *= 2 {
		time.Sleep(delay)
		o, err = p.bind(ib.UDPPort)
	}
	switch {
	case errors.Is(err, unix.EADDRINUSE):
		return o, fmt.Errorf("%w: %w: UDP port %d of %v belongs to another process, or to the kernel's rdma_rxe (%w); "+
			"use another address or iWARP", verbs.ErrNoDevice, softib.ErrTaken, ib.UDPPort, p.addr, err)
	case errors.Is(err, unix.EADDRNOTAVAIL):
		return o, fmt.Errorf("%w: %v is not ready for use: %w", verbs.ErrNoDevice, p.addr, err)
	}
	return o, err
}

// byFamily returns one of two values, by the family of the port's address.
func (p *port) byFamily(v4, v6 int) int {
	if p.addr.Is4() {
		return v4
	}
	return v6
}

func (p *port) level() int { return p.byFamily(unix.IPPROTO_IP, unix.IPPROTO_IPV6) }

func (p *port) sockaddr(addr netip.Addr, port uint16) unix.Sockaddr {
	if addr.Is4() {
		return &unix.SockaddrInet4{Addr: addr.As4(), Port: int(port)}
	}
	return &unix.SockaddrInet6{Addr: addr.As16(), Port: int(port), ZoneId: p.scope}
}

// bind opens a socket on the port's address. It stays unconnected and never
// fragments, which is what makes its IPv4 IDs predictable.
func (p *port) bind(udpPort uint16) (outlet, error) {
	fd, err := unix.Socket(p.byFamily(unix.AF_INET, unix.AF_INET6), unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return outlet{}, os.NewSyscallError("socket", err)
	}
	err = errors.Join(
		setOption(fd, p.level(), p.byFamily(unix.IP_MTU_DISCOVER, unix.IPV6_MTU_DISCOVER), unix.IP_PMTUDISC_DO),
		setOption(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, p.buffer),
		setOption(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 0),
	)
	if err == nil {
		err = os.NewSyscallError("bind", unix.Bind(fd, p.sockaddr(p.addr, udpPort)))
	}
	var bound unix.Sockaddr
	if err == nil {
		bound, err = unix.Getsockname(fd)
	}
	if err != nil {
		_ = unix.Close(fd)
		return outlet{}, err
	}
	return outlet{fd, addrPort(bound).Port()}, nil
}

func addrPort(sa unix.Sockaddr) netip.AddrPort {
	switch sa := sa.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), uint16(sa.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(sa.Addr), uint16(sa.Port))
	}
	return netip.AddrPort{}
}

func setOption(fd, level, option, value int) error {
	return os.NewSyscallError("setsockopt", unix.SetsockoptInt(fd, level, option, value))
}

func (p *port) configure(fd int, offload bool) (err error) {
	err = errors.Join(
		setOption(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, p.buffer),
		setOption(fd, p.level(), p.byFamily(unix.IP_RECVERR, unix.IPV6_RECVERR), 1),
	)
	if err == nil && p.addr.Is6() {
		err = setOption(fd, unix.IPPROTO_UDP, unix.UDP_NO_CHECK6_RX, 1) // RoCE has no UDP checksum
	}
	if err != nil {
		return err
	}
	if p.raw, err = p.file.SyscallConn(); err != nil {
		return err
	}
	granted, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF)
	if err != nil {
		return os.NewSyscallError("getsockopt", err)
	}
	_, err = unix.GetsockoptInt(fd, unix.IPPROTO_UDP, unix.UDP_SEGMENT)
	if p.segments = offload && err == nil; p.segments {
		p.info.Batch = maxDatagram
	}
	coalesces := offload && setOption(fd, unix.IPPROTO_UDP, unix.UDP_GRO, 1) == nil
	p.initReceiver(coalesces)

	// The kernel charges a packet that comes by itself about twice its size, and
	// hands back what has been read a quarter of the buffer at a time.
	if p.info.Capacity = granted / 8 * 3; coalesces {
		p.info.Capacity = granted / 8 * 5
	}
	p.outlets[0], err = p.bind(0)
	if err != nil {
		delete(p.outlets, 0)
	}
	return err
}

// outlet returns the socket whose source port shows a flow label. If it cannot
// be had, it returns another, and false.
func (p *port) outlet(flowLabel uint32) (outlet, bool) {
	if flowLabel == 0 {
		return p.outlets[0], true
	}
	source := ib.SourcePort(flowLabel)
	o, ok := p.outlets[source]
	if !ok {
		for old, spare := range p.outlets {
			if len(p.outlets) <= maxOutlets {
				break
			}
			if old != 0 {
				_ = unix.Close(spare.fd)
				delete(p.outlets, old)
			}
		}
		var err error
		if o, err = p.bind(source); err != nil {
			return p.outlets[0], p.outlets[0].port == source
		}
		p.outlets[source] = o
	}
	return o, true
}

func (p *port) Info() softib.PortInfo { return p.info }
func (p *port) Acquire() error        { return nil }
func (p *port) Release()              {}

func (p *port) Resolve(_ context.Context, path provider.Path, class qos.Class) (softib.Route, error) {
	remote := path.Remote.Addr()
	if remote.BitLen() != p.addr.BitLen() {
		return softib.Route{}, fmt.Errorf("%w: %v and %v are of different families", verbs.ErrUnreachable, p.addr, remote)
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
	route := softib.Route{Addr: p.inZone(remote), TrafficClass: class.TrafficClass(), FlowLabel: path.FlowLabel & ib.MaxFlowLabel}
	if _, ok := p.outlet(route.FlowLabel); !ok {
		route.FlowLabel = 0
	}
	if delete(p.detours, route.Addr); detour {
		p.detours[route.Addr] = int32(index)
	}
	return route, nil
}

// inZone gives a link-local peer the port's zone, so that it has one name.
func (p *port) inZone(addr netip.Addr) netip.Addr {
	if p.scope != 0 && addr.IsLinkLocalUnicast() {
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
	detour := p.detours[route.Addr]
	p.mu.Unlock()
	if mtu := p.routeMTU(route.Addr, detour); mtu != 0 {
		path.MTU = qos.Figure[int]{Value: mtu, Source: qos.Reported}
	}
	return path
}

// routeMTU asks the kernel, which knows the link, the route and what routers
// have told it. It sends nothing.
func (p *port) routeMTU(remote netip.Addr, detour int32) int {
	if p.addr.IsLoopback() {
		return p.info.MTU
	}
	o, err := p.bind(0)
	if err != nil {
		return p.info.MTU
	}
	defer unix.Close(o.fd)
	if detour != 0 {
		_ = setOption(o.fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, int(detour)) // at worst, the usual route's
	}
	if unix.Connect(o.fd, p.sockaddr(remote, ib.UDPPort)) != nil {
		return 0
	}
	mtu, err := unix.GetsockoptInt(o.fd, p.level(), p.byFamily(unix.IP_MTU, unix.IPV6_MTU))
	if err != nil {
		return 0
	}
	return pathMTU(mtu)
}

func (p *port) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed.Swap(true) {
		return nil
	}
	for _, o := range p.outlets {
		_ = unix.Close(o.fd)
	}
	return p.file.Close()
}
