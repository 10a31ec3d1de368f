package netinfo

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"syscall"
)

// The functions in this file use only package net, and are built on every system.

func portableLinks() (links, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, fmt.Errorf("list network interfaces: %w", err)
	}
	const usable = net.FlagUp | net.FlagRunning
	var ls links
	for _, ifi := range interfaces {
		l := &link{
			index:           ifi.Index,
			name:            ifi.Name,
			kind:            unknownKind,
			mtu:             ifi.MTU,
			parentNamespace: -1,
			up:              ifi.Flags&usable == usable,
			loopback:        ifi.Flags&net.FlagLoopback != 0,
		}
		if l.mtu <= 0 {
			l.mtu = 1500 // Windows gives none for its loopback
		}
		addrs, err := ifi.Addrs()
		if isShortage(err) { // any other error means that the interface has gone since it was listed
			return nil, fmt.Errorf("list network addresses: %w", err)
		}
		for _, a := range addrs {
			if n, ok := a.(*net.IPNet); ok {
				ones, size := n.Mask.Size()
				addr := toAddr(n.IP)
				l.addrs = append(l.addrs, netip.PrefixFrom(addr, ones-(size-addr.BitLen())))
			}
		}
		ls = append(ls, l)
	}
	return ls, nil
}

// portableLookUp finds a route from the source address that a socket gets. It cannot
// choose the interface, so it accepts via only if the peer is on that link.
func portableLookUp(local, remote netip.Addr, via *link) (route, error) {
	if via != nil && !via.isOnLink(remote) {
		return route{}, syscall.ENETUNREACH
	}
	const discardPort = 9
	source, err := SocketSource(local, netip.AddrPortFrom(remote, discardPort))
	if err != nil {
		return route{}, err
	}
	l, err := linkWithAddr(source)
	if err != nil {
		return route{}, err
	}
	r := route{link: l, source: l.addr(netip.PrefixFrom(source, 0))}
	// Most peers are not this host, so that is no reason to list the links again.
	ls, err := cachedLinks()
	if err != nil {
		return route{}, err
	}
	r.toSelf = remote.IsUnspecified() || remote == r.source || ls.holding(remote) != nil
	return r, nil
}

// SocketSource connects a UDP socket, which sends nothing, and returns its address. The
// socket is bound to local if that is valid. Unlike [Route], it obeys the rules for to's port.
func SocketSource(local netip.Addr, to netip.AddrPort) (netip.Addr, error) {
	remote := to.Addr()
	var from *net.UDPAddr
	if local.IsValid() {
		from = net.UDPAddrFromAddrPort(netip.AddrPortFrom(NumberZone(local), 0))
	}
	c, err := net.DialUDP("udp", from, net.UDPAddrFromAddrPort(netip.AddrPortFrom(NumberZone(remote), to.Port())))
	if call, ok := errors.AsType[*os.SyscallError](err); ok {
		if call.Syscall == "connect" && !isShortage(call) {
			return netip.Addr{}, noRoute(remote, call.Err)
		}
		if call.Syscall == "bind" && errors.Is(call, syscall.EADDRNOTAVAIL) {
			return netip.Addr{}, notOurs(local) // it may have gone since the links were listed
		}
		err = call
	}
	if err != nil {
		return netip.Addr{}, fmt.Errorf("look up the route to %v: %w", remote, err)
	}
	defer c.Close()
	return c.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap(), nil
}

// NumberZone replaces the interface's name in an address's zone with its index.
// Package net cannot do that on Linux without netlink. It leaves a zone that it cannot
// find as it is.
func NumberZone(addr netip.Addr) netip.Addr {
	if addr.Zone() == "" {
		return addr
	}
	l, _ := findLink(func(l *link) bool { return l.inZone(addr.Zone()) })
	if l == nil {
		return addr
	}
	return addr.WithZone(strconv.Itoa(l.index))
}
