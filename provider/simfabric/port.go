package simfabric

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/cm"
	"github.com/rdmaconn/rdmaconn/internal/topology/sa"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
)

// A Port is a device's connector for one link.
type Port struct {
	f      *Fabric
	device *Device
	number int
	iface  string
	leaf   *Switch // at the other end of link
	link   *Link
	gid    netip.Addr // the 128-bit InfiniBand address
	lid    uint16
	addrs  []netip.Addr
	// sockets holds the addresses that the host is using, in the order opened.
	sockets []*socket
	// neighbours is the cache of resolved addresses, like an ARP table.
	neighbours map[netip.Addr]bool

	// kernelCM plays the kernel's connection manager, which answers for addresses
	// that have no socket. kernelReply is the answer that it has just produced.
	kernelCM    *cm.Manager
	kernelReply *packet

	// saClient queries the subnet administrator, and receives through saQueue.
	// Both are nil until they are first needed.
	saClient *sa.Client
	saQueue  *sa.Queue
}

// AddPort adds a port with a link to s. If no address is given, the nth port on
// the mth switch, both counted from 1, gets 10.m.0.n. On InfiniBand a port has a
// single address.
func (d *Device) AddPort(s *Switch, addrs ...netip.Addr) (p *Port) {
	f := d.host.f
	f.change(func() {
		check(len(d.ports) < maxPorts, "device %v has %d ports already", d, maxPorts)
		for i, addr := range addrs {
			checkAddr(addr.Unmap())
			taken := slices.ContainsFunc(addrs[:i], func(a netip.Addr) bool { return a.Unmap() == addr.Unmap() })
			check(!taken && f.byAddr[addr.Unmap()] == nil, "two ports with the address %v", addr)
		}
		check(f.cfg.Kind == Ethernet || len(addrs) <= 1, "%d addresses for an InfiniBand port", len(addrs))
		p = &Port{f: f, device: d, number: len(d.ports) + 1, leaf: s, neighbours: map[netip.Addr]bool{}}
		p.iface = fmt.Sprintf("%sp%d", d.name, p.number)
		p.link = f.newLink(p, s)
		if f.cfg.Kind == InfiniBand {
			gid := [16]byte{0xfe, 0x80}
			binary.BigEndian.PutUint64(gid[8:], d.guid+uint64(p.number))
			p.gid = netip.AddrFrom16(gid)
			p.assignLIDs()
		}
		d.ports = append(d.ports, p)
		d.host.ports = append(d.host.ports, p)
		if len(addrs) == 0 {
			addrs = []netip.Addr{f.freeAddr(s)}
		}
		for _, addr := range addrs {
			p.addAddr(addr.Unmap())
		}
		p.queueChange(verbs.Change{Kind: verbs.DeviceChanged})
	})
	return p
}

// freeAddr returns the first unused default address for a port on s.
func (f *Fabric) freeAddr(s *Switch) netip.Addr {
	m := slices.Index(f.switches, s) + 1
	addr := netip.AddrFrom4([4]byte{10, byte(m), byte(m >> 8), 1})
	for f.byAddr[addr] != nil {
		addr = addr.Next()
	}
	return addr
}

// String returns the port's number with its device's name, as in "a/sim0/1".
func (p *Port) String() string { return fmt.Sprintf("%v/%d", p.device, p.number) }

func (p *Port) working() bool { return !p.device.removed }

// Device returns the device that has the port.
func (p *Port) Device() *Device { return p.device }

// Link returns the link from the port to its switch.
func (p *Port) Link() *Link { return p.link }

// Addr returns the port's first IP address, or the zero Addr if it has none.
func (p *Port) Addr() netip.Addr {
	if addrs := readLocked(p.f, &p.addrs); len(addrs) > 0 {
		return addrs[0]
	}
	return netip.Addr{}
}

// AddAddr gives the port an address. If another port has that address, the address
// moves, and other hosts are told that a neighbour has changed.
func (p *Port) AddAddr(addr netip.Addr) {
	addr = addr.Unmap()
	p.f.change(func() {
		old := p.f.byAddr[addr]
		if old == p {
			return
		}
		checkAddr(addr)
		check(p.f.cfg.Kind == Ethernet || len(p.addrs) == 0, "a second address for the InfiniBand port %v", p)
		if old != nil {
			old.removeAddr(addr)
		}
		p.addAddr(addr)
		for _, h := range p.f.hosts {
			if old != nil && h != p.device.host {
				h.queueChange(verbs.Change{Kind: verbs.NeighbourChanged, Addr: addr})
			}
		}
	})
}

// RemoveAddr takes an address from the port. What is open on it fails as if the
// device had been removed.
func (p *Port) RemoveAddr(addr netip.Addr) { p.f.change(func() { p.removeAddr(addr.Unmap()) }) }

func checkAddr(addr netip.Addr) {
	check(addr.IsGlobalUnicast() && addr.Zone() == "", "%v is not a global unicast address", addr)
}

func (p *Port) addAddr(addr netip.Addr) {
	// The slice is copied, because Addr reads it after releasing the lock.
	p.addrs = append(slices.Clip(p.addrs), addr)
	p.f.byAddr[addr] = p
	p.queueChange(verbs.Change{Kind: verbs.AddressChanged, Addr: addr})
}

func (p *Port) removeAddr(addr netip.Addr) {
	i := slices.Index(p.addrs, addr)
	if i < 0 {
		return
	}
	p.addrs = slices.Concat(p.addrs[:i], p.addrs[i+1:])
	delete(p.f.byAddr, addr)
	if s := p.socketFor(addr); s != nil {
		s.remove()
	}
	p.queueChange(verbs.Change{Kind: verbs.AddressChanged, Addr: addr, Down: true})
}

// LID returns the first of an InfiniBand port's LIDs, or 0 on Ethernet.
func (p *Port) LID() uint16 { return readLocked(p.f, &p.lid) }

// ChangeLID gives an InfiniBand port new LIDs, as a new subnet manager may.
// Packets for the old ones are dropped, and the subnet sends a trap.
func (p *Port) ChangeLID() {
	check(p.f.cfg.Kind == InfiniBand, "the Ethernet port %v has no LID", p)
	p.f.change(func() {
		delete(p.f.byLID, p.lid)
		p.assignLIDs()
		p.resetSAClient()
		p.queueChange(verbs.Change{Kind: verbs.PathChanged})
		p.f.queueTrap(samad.Notice{Trap: samad.TrapPortUp, GID: p.gid})
	})
}

// queueChange reports c, as a change of this port, once the lock is released.
func (p *Port) queueChange(c verbs.Change) {
	c.Interface = p.iface
	p.device.host.queueChange(c)
}
