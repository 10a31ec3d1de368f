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
	"github.com/rdmaconn/rdmaconn/provider"
)

// A Host is a machine on the fabric.
type Host struct {
	f       *Fabric
	name    string
	devices []*Device
	ports   []*Port
	// stack is the host since it last started.
	stack *stack
	// lose is how many resolutions are still to be lost.
	lose int
}

// Host returns the host with the given name, which it adds if there is none.
func (f *Fabric) Host(name string) *Host {
	f.mu.Lock()
	defer f.mu.Unlock()
	if i := slices.IndexFunc(f.hosts, func(h *Host) bool { return h.name == name }); i >= 0 {
		return f.hosts[i]
	}
	h := &Host{f: f, name: name}
	h.boot()
	f.hosts = append(f.hosts, h)
	return h
}

// String returns the host's name.
func (h *Host) String() string { return h.name }

// Providers returns what a conn.Dialer or a conn.ListenConfig needs to run on
// the host. They are good until the host restarts.
func (h *Host) Providers() []provider.Provider {
	return []provider.Provider{read(h.f, &h.stack).provider}
}

// Ports returns the ports of all the host's devices, in the order that they
// were added.
func (h *Host) Ports() []*Port { return slices.Clone(read(h.f, &h.ports)) }

// Port returns the port with index i, from 0, in [Host.Ports].
func (h *Host) Port(i int) *Port {
	ports := read(h.f, &h.ports)
	check(i >= 0 && i < len(ports), "host %s has no port with the index %d", h.name, i)
	return ports[i]
}

// HostStats count a host's packets since it last started.
type HostStats struct {
	Sent, Received, Retransmitted int64
	// These were dropped. Malformed ones were cut short or made no sense,
	// Corrupt ones failed their CRC, Unsolicited ones were for no queue pair or
	// connection of their sender's, and Overflowed ones were requests or
	// datagrams that found their queue full.
	Malformed, Corrupt, Unsolicited, Overflowed int64
}

// Stats returns the host's counters.
func (h *Host) Stats() HostStats {
	c := read(h.f, &h.stack).provider.Counters()
	return HostStats{
		Sent: c.Sent, Received: c.Received, Retransmitted: c.Retransmitted,
		Malformed: c.Malformed + c.Truncated, Corrupt: c.Corrupt,
		Unsolicited: c.Unsolicited, Overflowed: c.Overflowed,
	}
}

// Kill is Restart for a process that dies on a host that does not. Its peers are
// sent word, once, that each connection has ended.
func (h *Host) Kill() {
	read(h.f, &h.stack).provider.Kill(verbs.ErrDeviceRemoved)
	h.Restart()
}

// Restart makes the host forget every connection and listener, with no word to
// its peers, as in a crash. Its old providers fail for good, as if their devices had been
// removed, and [Host.Providers] returns new ones.
func (h *Host) Restart() {
	h.f.change(func() {
		h.halt()
		h.boot()
		for _, p := range h.ports {
			clear(p.neighbours)
			p.resetClient()
		}
	})
}

// LoseResolutions empties the host's cache of neighbours, and has its next n
// attempts to resolve an address go unanswered. Each fails after 100 ms.
func (h *Host) LoseResolutions(n int) {
	h.f.locked(func() {
		h.lose = n
		for _, p := range h.ports {
			clear(p.neighbours)
		}
	})
}

func (h *Host) tell(c verbs.Change) {
	s := h.stack
	h.f.tell(func() { s.notify(c) })
}

// A Device is an RDMA adapter.
type Device struct {
	host        *Host
	name        string
	guid        uint64
	ports       []*Port
	removed     bool
	used, limit int // queue pairs
}

// AddDevice adds a device with no ports yet. A host's are named "sim0", "sim1"
// and so on.
func (h *Host) AddDevice() (d *Device) {
	h.f.locked(func() {
		d = &Device{host: h, name: fmt.Sprint("sim", len(h.devices)), guid: h.f.newGUID(), limit: -1}
		h.devices = append(h.devices, d)
	})
	return d
}

// String returns the device's name with its host's, as in "a/sim0".
func (d *Device) String() string { return d.host.name + "/" + d.name }

// Remove takes the device out of its host. All that is open on it fails, peers
// get no word, and its links go down.
func (d *Device) Remove() { d.setRemoved(true) }

// Restore undoes Remove.
func (d *Device) Restore() { d.setRemoved(false) }

func (d *Device) setRemoved(removed bool) {
	d.host.f.change(func() {
		if d.removed == removed {
			return
		}
		d.removed = removed
		for _, p := range d.ports {
			p.failEndpoints()
			p.tell(verbs.Change{Kind: verbs.DeviceChanged, Down: removed})
		}
	})
}

// LimitQueuePairs makes the device refuse new queue pairs while it has n or
// more. A negative n, the default, means no limit.
func (d *Device) LimitQueuePairs(n int) { d.host.f.locked(func() { d.limit = n }) }

// QueuePairs returns the number in use, for connections and for datagrams.
func (d *Device) QueuePairs() int { return read(d.host.f, &d.used) }

// A Port is a device's socket for one link.
type Port struct {
	f      *Fabric
	device *Device
	number int
	iface  string
	leaf   *Switch
	link   *Link
	gid    netip.Addr
	lid    uint16
	addrs  []netip.Addr
	// open holds the addresses that the host is using, in the order opened.
	open       []*endpoint
	neighbours map[netip.Addr]bool
	// refuser stands for the kernel, which answers for addresses not in use.
	refuser *cm.Manager
	refusal *packet // what it has just answered
	client  *sa.Client
	answers *sa.Queue
}

// AddPort adds a port with a link to s. If no address is given, the nth port on
// the mth switch, both from 1, gets 10.m.0.n. On InfiniBand a port has a single
// address.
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
		d.ports, d.host.ports = append(d.ports, p), append(d.host.ports, p)
		if len(addrs) == 0 {
			addrs = []netip.Addr{f.freeAddr(s)}
		}
		for _, addr := range addrs {
			p.addAddr(addr.Unmap())
		}
		p.tell(verbs.Change{Kind: verbs.DeviceChanged})
	})
	return p
}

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
	if addrs := read(p.f, &p.addrs); len(addrs) > 0 {
		return addrs[0]
	}
	return netip.Addr{}
}

// AddAddr gives the port an address. If another port has it, it moves, and
// other hosts learn of a changed neighbour.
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
				h.tell(verbs.Change{Kind: verbs.NeighbourChanged, Addr: addr})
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
	p.addrs, p.f.byAddr[addr] = append(slices.Clip(p.addrs), addr), p
	p.tell(verbs.Change{Kind: verbs.AddressChanged, Addr: addr})
}

func (p *Port) removeAddr(addr netip.Addr) {
	if i := slices.Index(p.addrs, addr); i >= 0 {
		p.addrs = slices.Concat(p.addrs[:i], p.addrs[i+1:])
		delete(p.f.byAddr, addr)
		if e := p.endpoint(addr); e != nil {
			e.remove()
		}
		p.tell(verbs.Change{Kind: verbs.AddressChanged, Addr: addr, Down: true})
	}
}

// LID returns the first of an InfiniBand port's LIDs, or 0 on Ethernet.
func (p *Port) LID() uint16 { return read(p.f, &p.lid) }

// ChangeLID gives an InfiniBand port new LIDs, as a new subnet manager may.
// Packets for the old ones go nowhere, and the subnet sends a trap.
func (p *Port) ChangeLID() {
	check(p.f.cfg.Kind == InfiniBand, "the Ethernet port %v has no LID", p)
	p.f.change(func() {
		delete(p.f.byLID, p.lid)
		p.assignLIDs()
		p.resetClient()
		p.tell(verbs.Change{Kind: verbs.PathChanged})
		p.f.trap(samad.Notice{Trap: samad.TrapPortUp, GID: p.gid})
	})
}

func (p *Port) tell(c verbs.Change) {
	c.Interface = p.iface
	p.device.host.tell(c)
}
