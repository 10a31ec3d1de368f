package netinfo

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// The functions in this file use only package net. They are built on every system,
// so that they are tested on Linux too.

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
			kind:            "interface",
			mtu:             ifi.MTU,
			parentNamespace: -1,
			up:              ifi.Flags&usable == usable,
			loopback:        ifi.Flags&net.FlagLoopback != 0,
		}
		if l.mtu <= 0 {
			l.mtu = 1500 // Windows gives none for its loopback
		}
		addrs, _ := ifi.Addrs() // the interface may have gone since it was listed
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
	if err != nil {
		return route{}, err
	}
	defer c.Close()
	r := route{source: c.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()}
	r.link, err = linkWithAddr(r.source)
	if err != nil {
		return route{}, err
	}
	_, err = linkWithAddr(remote)
	r.toSelf = err == nil || remote.IsUnspecified()
	return r, nil
}

// publishDifferences publishes the changes between two listings of the links.
func publishDifferences(before, after links, publish func(verbs.Change)) {
	// publishMissing reports the addresses of l that other lacks.
	publishMissing := func(l, other *link, down bool) {
		for _, p := range l.addrs {
			if other == nil || !slices.Contains(other.addrs, p) {
				publish(verbs.Change{Kind: verbs.AddressChanged, Interface: l.name, Addr: l.addr(p), Down: down})
			}
		}
	}
	for _, old := range before {
		current := after.byIndex(old.index)
		publishMissing(old, current, true)
		publishLinkChange(old, current, publish)
	}
	for _, current := range after {
		old := before.byIndex(current.index)
		if old == nil {
			publishLinkChange(nil, current, publish)
		}
		publishMissing(current, old, false)
	}
}
