package netinfo

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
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

// portableLookUp connects a UDP socket, which sends nothing, and sees which
// source address it gets. It cannot choose the interface, so it accepts via only
// if the peer is on that link.
func portableLookUp(local, remote netip.Addr, via *link) (route, error) {
	containsPeer := func(p netip.Prefix) bool { return p.Contains(remote.WithZone("")) }
	if via != nil && !slices.ContainsFunc(via.addrs, containsPeer) {
		return route{}, syscall.ENETUNREACH
	}
	var from *net.UDPAddr
	if local.IsValid() {
		from = net.UDPAddrFromAddrPort(netip.AddrPortFrom(local, 0))
	}
	const discardPort = 9
	c, err := net.DialUDP("udp", from, net.UDPAddrFromAddrPort(netip.AddrPortFrom(remote, discardPort)))
	var call *os.SyscallError
	if errors.As(err, &call) && call.Syscall == "connect" && !isShortage(err) {
		return route{}, noRoute(remote, call.Err)
	}
	if call != nil {
		err = call
	}
	if err != nil {
		return route{}, fmt.Errorf("look up the route to %v: %w", remote, err)
	}
	defer c.Close()
	r := route{source: c.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()}
	r.link, err = linkWithAddr(r.source)
	if err != nil {
		return route{}, err
	}
	// Most peers are not this host, so that is no reason to list the links again.
	ls, err := cachedLinks()
	if err != nil {
		return route{}, err
	}
	r.toSelf = remote.IsUnspecified() || remote == r.source || ls.holding(remote) != nil
	return r, nil
}
