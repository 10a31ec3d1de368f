package simfabric

import (
	"cmp"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/topology/sa/responder"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A Kind is a kind of fabric.
type Kind uint8

// The kinds of fabric.
const (
	Ethernet   Kind = iota // its network is "roce"
	InfiniBand             // its network is "ib"
)

// String returns the name of the network to dial: "roce" or "ib".
func (k Kind) String() string {
	if k == InfiniBand {
		return "ib"
	}
	return "roce"
}

// Config describes a fabric. The zero value is Ethernet with no faults.
type Config struct {
	// Kind says whether the fabric is Ethernet or InfiniBand.
	Kind Kind
	// Seed decides every random fault: with one seed, the same thing always happens
	// to the nth packet on a link.
	Seed uint64

	// Rate, MTU and Faults are what each link starts with. The defaults are
	// 100 Gb/s and 4096 bytes of payload.
	Rate   qos.Rate
	MTU    int
	Faults Faults

	// LMC is InfiniBand's LID mask control, from 0 to 7. It gives each port 2^LMC
	// LIDs, each with a route of its own.
	LMC int
	// ServiceLevels maps an InfiniBand QoS class to a service level, from 0 to 15.
	// Classes that it lacks get level 0. If it is nil, classes 1 to 3, which are
	// those of the named classes in package qos, get levels 1 to 3.
	ServiceLevels map[uint16]uint8
}

// Stats count what has happened on a whole fabric.
type Stats struct {
	// AddressLookups counts resolutions of an IP address that no cache answered.
	AddressLookups int
	// PathQueries counts requests to the subnet administrator for PathRecords,
	// which describe the paths between two ports.
	PathQueries int
	// ConnectRequests counts the messages that hosts have sent to open a
	// connection, and SIDRRequests those sent to find a datagram queue pair. Both
	// include retransmissions.
	ConnectRequests, SIDRRequests int
	// Undeliverable counts packets that had no route, or that nothing accepted at
	// their destination.
	Undeliverable int
}

// A Fabric is a simulated network.
type Fabric struct {
	cfg           Config
	start         time.Time
	administrator *responder.Responder
	filter        atomic.Pointer[filter]

	// mu guards the fields below, and those of all the fabric's parts.
	mu       sync.Mutex
	closed   bool
	hosts    []*Host
	switches []*Switch
	links    []*Link
	byAddr   map[netip.Addr]*Port
	byLID    map[uint16]*Port // by the port's first LID
	guids    uint64           // the number of GUIDs given out
	nextLID  int
	reroutes int // calls of Reroute, each of which shifts the choice among equal routes
	counters Stats
	captures map[*capture]struct{}
	traffic
	// callbacks are run by change, after it has released mu.
	callbacks []func()
}

// New returns a fabric with nothing in it.
func New(cfg Config) *Fabric {
	cfg.Rate = cmp.Or(cfg.Rate, 100*qos.Gbps)
	cfg.MTU = cmp.Or(cfg.MTU, ib.MaxMTU)
	check(cfg.Kind <= InfiniBand, "unknown kind %d", cfg.Kind)
	check(cfg.LMC >= 0 && cfg.LMC <= 7, "LMC %d is outside 0 to 7", cfg.LMC)
	checkRate(cfg.Rate)
	checkMTU(cfg.MTU)
	cfg.Faults.check()
	levels := map[uint16]uint8{}
	if cfg.ServiceLevels == nil {
		levels = map[uint16]uint8{1: 1, 2: 2, 3: 3}
	}
	for class, level := range cfg.ServiceLevels {
		check(level <= 15, "service level %d is over 15", level)
		levels[class] = level
	}
	cfg.ServiceLevels = levels

	f := &Fabric{
		cfg:      cfg,
		start:    time.Now(),
		nextLID:  managerLID + 1,
		byAddr:   map[netip.Addr]*Port{},
		byLID:    map[uint16]*Port{},
		captures: map[*capture]struct{}{},
	}
	f.administrator = responder.New(subnet{f}, f.deliverFromSA)
	return f
}

// Pair returns a fabric with the hosts "a" and "b", joined by the given number of
// rails, which share nothing. Rail r, counted from 1, consists of the switch
// "rail<r>" and a device at each host, with the addresses 10.r.0.1 and 10.r.0.2.
func Pair(cfg Config, rails int) (f *Fabric, a, b *Host) {
	f = New(cfg)
	a, b = f.Host("a"), f.Host("b")
	for r := range rails {
		s := f.Switch(fmt.Sprint("rail", r+1))
		a.AddDevice().AddPort(s)
		b.AddDevice().AddPort(s)
	}
	return f, a, b
}

// FatTree returns a fabric with no hosts yet, in which each of the switches
// "leaf1", "leaf2" and so on has a link to each of "spine1", "spine2" and so on.
func FatTree(cfg Config, leaves, spines int) *Fabric {
	f := New(cfg)
	for l := range leaves {
		f.Switch(fmt.Sprint("leaf", l+1))
	}
	for _, leaf := range f.switches {
		for s := range spines {
			f.Connect(leaf, f.Switch(fmt.Sprint("spine", s+1)))
		}
	}
	return f
}

// Stats returns the fabric's counters.
func (f *Fabric) Stats() Stats {
	c := readLocked(f, &f.counters)
	c.PathQueries = f.administrator.Requests(samad.AttrPath)
	return c
}

// Close stops the fabric and its goroutines. Whatever is still open on its
// hosts fails as if their devices had been removed.
func (f *Fabric) Close() {
	f.change(func() {
		f.closed = true
		f.stopTraffic()
		for _, h := range f.hosts {
			h.halt()
			for _, p := range h.ports {
				if client := p.saClient; client != nil {
					f.afterUnlock(func() { _ = client.Close() }) // Closing its queue cannot fail.
				}
			}
		}
	})
}

// change runs edit with the lock held and updates the routes. It then releases the
// lock, and runs the callbacks that were queued meanwhile.
func (f *Fabric) change(edit func()) {
	var callbacks []func()
	f.locked(func() {
		edit()
		f.updateRoutes()
		callbacks = f.callbacks
		f.callbacks = nil
	})
	for _, callback := range callbacks {
		callback()
	}
}

// afterUnlock queues a callback for the current call of change to run.
func (f *Fabric) afterUnlock(callback func()) { f.callbacks = append(f.callbacks, callback) }

// locked calls run with the lock held. It is for edits that queue no callback and
// affect no route.
func (f *Fabric) locked(run func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	run()
}

// readLocked takes the fabric's lock, and returns a copy of *v.
func readLocked[T any](f *Fabric, v *T) T {
	f.mu.Lock()
	defer f.mu.Unlock()
	return *v
}

// newGUID returns a new GUID, the 64-bit identifier of a device or a switch. It is
// marked as locally administered, and its low byte is left for a port number.
func (f *Fabric) newGUID() uint64 {
	f.guids++
	return 0x02<<56 | f.guids<<8
}

// check panics with the given message unless ok is true.
func check(ok bool, format string, args ...any) {
	if !ok {
		panic("simfabric: " + fmt.Sprintf(format, args...))
	}
}

func checkRate(r qos.Rate) { check(r > 0, "a rate of %d bits a second is not positive", int64(r)) }

func checkMTU(n int) {
	check(n > 0 && ib.FitMTU(n) == n, "MTU %d is not 256, 512, 1024, 2048 or 4096", n)
}
