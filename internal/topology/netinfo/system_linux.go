package netinfo

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// dump calls list, and repeats the call if a change interrupted its netlink dump.
// If every try is interrupted, it returns the last result. That is good enough,
// because the change is also announced.
func dump[T any](list func() ([]T, error)) (items []T, err error) {
	for range 5 {
		items, err = list()
		if !errors.Is(err, netlink.ErrDumpInterrupted) {
			return items, err
		}
	}
	return items, nil
}

// readLinks lists the links with their usable addresses.
func readLinks() (links, error) {
	raw, err := dump(netlink.LinkList)
	if err != nil {
		return nil, fmt.Errorf("list network interfaces: %w", err)
	}
	addrs, err := dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list network addresses: %w", err)
	}
	ls := make(links, len(raw))
	byIndex := make(map[int]*link, len(raw))
	for i, r := range raw {
		ls[i] = toLink(r)
		byIndex[ls[i].index] = ls[i]
	}
	for _, a := range addrs {
		if l := byIndex[a.LinkIndex]; l != nil && a.IPNet != nil && bindable(a.Flags) {
			bits, _ := a.Mask.Size()
			l.addrs = append(l.addrs, netip.PrefixFrom(toAddr(a.IP), bits))
		}
	}
	return ls, nil
}

// bindable reports whether duplicate address detection lets an address be used.
func bindable(flags int) bool {
	return flags&unix.IFA_F_TENTATIVE == 0 || flags&unix.IFA_F_OPTIMISTIC != 0
}

func toLink(raw netlink.Link) *link {
	a := raw.Attrs()
	// IFF_RUNNING is not used, because it lags behind the carrier by up to a second.
	const usable = unix.IFF_UP | unix.IFF_LOWER_UP
	l := &link{
		index:           a.Index,
		name:            a.Name,
		kind:            raw.Type(),
		mtu:             a.MTU,
		up:              a.RawFlags&usable == usable,
		loopback:        a.Flags&net.FlagLoopback != 0,
		parent:          a.ParentIndex,
		master:          a.MasterIndex,
		parentNamespace: a.NetNsID,
	}
	switch raw := raw.(type) {
	case *netlink.Vlan:
		l.vlan = raw.VlanId
	case *netlink.Tuntap:
		if raw.Mode == netlink.TUNTAP_MODE_TUN {
			l.kind = "tun"
		}
	}
	return l
}

// lookUp asks the kernel for a route, through via unless that is nil.
func lookUp(local, remote netip.Addr, via *link) (route, error) {
	if zone := remote.Zone(); via == nil && zone != "" {
		var err error
		via, err = findLink(func(l *link) bool { return l.inZone(zone) })
		if via == nil {
			return route{}, errors.Join(fmt.Errorf("there is no interface %q", zone), err)
		}
	}
	if remote.IsUnspecified() && remote.Is6() {
		remote = netip.IPv6Loopback()
	}
	opts := netlink.RouteGetOptions{SrcAddr: local.AsSlice()}
	if via != nil {
		opts.OifIndex = via.index
		if remote.Is4() {
			// If the interface has no route, IPv4 assumes that the peer is on the
			// link. Asking for the routing table's entry makes it fail instead.
			entry := opts
			entry.FIBMatch = true
			if _, err := netlink.RouteGetWithOptions(remote.AsSlice(), &entry); err != nil {
				return route{}, err
			}
		} else {
			// With a source address, IPv6 takes the interface only as a preference.
			// If it picks another, ask again without the source.
			r, err := getRoute(local, remote, opts)
			if err == nil && (r.toSelf || r.link.index == via.index) {
				return r, nil
			}
			opts.SrcAddr = nil
		}
	}
	r, err := getRoute(local, remote, opts)
	if err == nil && via != nil && !r.toSelf && r.link.index != via.index {
		return route{}, syscall.ENETUNREACH
	}
	return r, err
}

// getRoute makes one route query, and converts its answer.
func getRoute(local, remote netip.Addr, opts netlink.RouteGetOptions) (route, error) {
	answers, err := netlink.RouteGetWithOptions(remote.AsSlice(), &opts)
	if err != nil {
		return route{}, err
	}
	if len(answers) == 0 || (answers[0].Type != unix.RTN_UNICAST && answers[0].Type != unix.RTN_LOCAL) {
		return route{}, errors.New("it is not the address of one host")
	}
	a := answers[0]
	r := route{source: local, gateway: toAddr(a.Gw), mtu: a.MTU, toSelf: a.Type == unix.RTN_LOCAL}
	if via, ok := a.Via.(*netlink.Via); ok {
		r.gateway = toAddr(via.Addr)
	}
	r.link, err = findLink(func(l *link) bool { return l.index == a.LinkIndex })
	if r.link == nil {
		return route{}, errors.Join(syscall.ENETUNREACH, err)
	}
	if !local.IsValid() {
		r.source = toAddr(a.Src)
	}
	if !r.source.IsValid() {
		return route{}, fmt.Errorf("%s has no address to send from", r.link.name)
	}
	if r.source.Is6() && r.source.IsLinkLocalUnicast() && r.source.Zone() == "" {
		r.source = r.source.WithZone(r.link.name)
		if r.toSelf {
			r.source = r.source.WithZone(remote.Zone())
		}
	}
	if r.gateway.Is6() && r.gateway.IsLinkLocalUnicast() {
		r.gateway = r.gateway.WithZone(r.link.name)
	}
	return r, nil
}

// Pin makes a socket that will be bound to path.Local leave by path.Interface.
// It does nothing if the system would choose that interface anyway. If the
// address or the interface has gone, the error is [verbs.ErrStalePath].
func Pin(fd uintptr, path provider.Path) error {
	if detour, err := Detour(path); err != nil || !detour {
		return err
	}
	err := unix.BindToDevice(int(fd), path.Interface)
	if errors.Is(err, unix.ENODEV) {
		err = verbs.ErrStalePath
	}
	if err != nil {
		return fmt.Errorf("bind to interface %q: %w", path.Interface, err)
	}
	return nil
}
