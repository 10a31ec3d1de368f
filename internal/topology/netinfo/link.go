package netinfo

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// unknownKind is the kind of a link that netlink has not described.
const unknownKind = "interface"

// A link is a network interface.
type link struct {
	index int
	name  string
	// kind is the kernel's name for the type of link, such as "vlan".
	kind         string
	mtu          int
	up, loopback bool
	addrs        []netip.Prefix
	vlan         int
	linkAddr     net.HardwareAddr
	// noARP means that the link does not resolve addresses.
	noARP bool
	// tagPriorities maps Linux's priority of a packet to the one in a VLAN's tag.
	tagPriorities map[uint32]uint32
	// parent is the link that this one is stacked on, and master the bond or
	// bridge that it belongs to. Both are indexes, or zero.
	parent, master int
	// parentNamespace is the ID of parent's network namespace. It is negative for
	// the namespace of this process.
	parentNamespace int
}

// addr returns the address of p, which is one of the link's prefixes. A link-local
// IPv6 address gets the link's zone.
func (l *link) addr(p netip.Prefix) netip.Addr {
	if a := p.Addr(); a.Is6() && a.IsLinkLocalUnicast() {
		return a.WithZone(l.name)
	}
	return p.Addr()
}

// holds reports whether a is one of the link's own addresses. The loopback
// interface has all the IPv4 addresses in its prefixes.
func (l *link) holds(a netip.Addr) bool {
	if !l.inZone(a.Zone()) {
		return false
	}
	unzoned := a.WithZone("")
	return slices.ContainsFunc(l.addrs, func(p netip.Prefix) bool {
		return p.Addr() == unzoned || (l.loopback && p.Contains(unzoned) && unzoned.Is4())
	})
}

// prefixOf returns the link's own address a with the length of its subnet.
func (l *link) prefixOf(a netip.Addr) netip.Prefix {
	for _, p := range l.addrs {
		if p.Addr() == a.WithZone("") {
			return p
		}
	}
	return netip.PrefixFrom(a, a.BitLen())
}

// isOnLink reports whether a is in one of the link's subnets.
func (l *link) isOnLink(a netip.Addr) bool {
	return slices.ContainsFunc(l.addrs, func(p netip.Prefix) bool { return p.Contains(a.WithZone("")) })
}

// inZone reports whether an IPv6 zone is empty or names the link.
func (l *link) inZone(zone string) bool {
	return zone == "" || zone == l.name || zone == fmt.Sprint(l.index)
}

// isPortless reports whether the link exists only to hold addresses, and carries
// no packets out of the host.
func (l *link) isPortless() bool { return l.loopback || l.kind == "dummy" }

// links are the host's interfaces, in the system's order.
type links []*link

func (ls links) find(match func(*link) bool) *link {
	if i := slices.IndexFunc(ls, match); i >= 0 {
		return ls[i]
	}
	return nil
}

func (ls links) byIndex(index int) *link {
	return ls.find(func(l *link) bool { return l.index == index })
}

// with returns ls with l added, unless it has that already.
func (ls links) with(l *link) links {
	if slices.Contains(ls, l) {
		return ls
	}
	return append(ls, l)
}

// holding returns the link that has a local address, or nil.
func (ls links) holding(addr netip.Addr) *link {
	return ls.find(func(l *link) bool { return l.holds(addr) })
}

// findLink returns the first link that matches, or nil. If no cached link matches,
// it reads the links again, so that a new link or address can be used at once.
func findLink(match func(*link) bool) (*link, error) {
	if ls, ok := linkCache.Get(struct{}{}, maxAge()); ok {
		if l := ls.find(match); l != nil {
			return l, nil
		}
	}
	linkCache.Clear()
	ls, err := cachedLinks()
	return ls.find(match), err
}

// Devices lists the network interfaces as they are now, with the link's MTU.
// Link-local IPv6 addresses have their zone.
func Devices() ([]provider.Device, error) {
	ls, err := readLinks()
	if err != nil {
		return nil, err
	}
	devices := make([]provider.Device, len(ls))
	for i, l := range ls {
		d := provider.Device{Name: l.name, Port: 1, Interface: l.name, Up: l.up, MTU: l.mtu}
		lower := ls.beneath(l, inspect)
		d.Rate, d.NUMANode = lower.rate, lower.node
		for _, p := range l.addrs {
			d.Addrs = append(d.Addrs, l.addr(p))
		}
		devices[i] = d
	}
	return devices, nil
}

// LinkMTU returns the MTU of the named interface. If there is none, the error is
// [verbs.ErrNoDevice].
func LinkMTU(name string) (int, error) {
	l, err := linkNamed(name)
	if err != nil {
		return 0, err
	}
	return l.mtu, nil
}

// Index is like [LinkMTU], for the interface's index.
func Index(name string) (int, error) {
	l, err := linkNamed(name)
	if err != nil {
		return 0, err
	}
	return l.index, nil
}

// VLANPriority returns the priority in the VLAN tag of a packet that leaves by the
// named interface with the given Linux priority. It is zero unless the interface is a
// VLAN or directly on one.
func VLANPriority(name string, priority int) (uint8, error) {
	l, err := linkNamed(name)
	if err != nil {
		return 0, err
	}
	if l.kind != "vlan" && l.parent != 0 && l.parentNamespace < 0 {
		ls, err := cachedLinks()
		if err != nil {
			return 0, err
		}
		l = cmp.Or(ls.byIndex(l.parent), l)
	}
	return uint8(l.tagPriorities[uint32(priority)]), nil
}

func linkNamed(name string) (*link, error) {
	l, err := findLink(func(l *link) bool { return l.name == name })
	if l == nil && err == nil {
		err = fmt.Errorf("%w: there is no interface %q", verbs.ErrNoDevice, name)
	}
	return l, err
}

// InterfaceOf returns the name of the interface that holds a local address. If
// none does, the error is [verbs.ErrNoDevice].
func InterfaceOf(addr netip.Addr) (string, error) {
	l, err := linkWithAddr(addr)
	if err != nil {
		return "", err
	}
	return l.name, nil
}

// linkWithAddr returns the link that has a local address. A route of the type local
// gives the host addresses that are on no link, and those count as the loopback's.
func linkWithAddr(addr netip.Addr) (*link, error) {
	l, err := findLink(func(l *link) bool { return l.holds(addr) })
	if l != nil || err != nil {
		return l, err
	}
	routed, err := isRoutedToSelf(addr)
	if routed {
		l, err = findLink(func(l *link) bool { return l.loopback })
	}
	if l == nil && err == nil {
		err = notOurs(addr)
	}
	return l, err
}

func notOurs(addr netip.Addr) error {
	return verbs.NoAddress("%v is not an address of this host", addr)
}

// toAddr converts a net.IP or the bytes of an address. It unmaps an IPv4 address.
func toAddr(ip []byte) netip.Addr {
	a, _ := netip.AddrFromSlice(ip)
	return a.Unmap()
}
