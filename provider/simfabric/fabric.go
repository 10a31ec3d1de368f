// Package simfabric is an RDMA network inside the process, with faults on
// demand, for testing how a program copes with them.
//
// A [Fabric] has hosts, whose devices have ports, which links join to switches.
// It is Ethernet, with RoCE, or an InfiniBand subnet. [Pair] builds the usual
// one. Give a host's [Host.Providers] to a conn.Dialer or a conn.ListenConfig,
// and then cut, impair or remove whatever lies between the two.
//
// The hosts run the transport and connection manager of software RoCE. A fabric
// needs no privileges and opens no socket. It works in real time, and in virtual
// time if it is made inside a [testing/synctest] bubble.
//
// All methods are safe for concurrent use. They panic on arguments that describe
// no possible network, such as a loss above 1.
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
	Kind Kind
	// Seed decides every random fault: with one seed, the nth packet on a link
	// always meets the same fate.
	Seed uint64

	// Rate, MTU and Faults are what each link starts with. The defaults are
	// 100 Gb/s and 4096 bytes of payload.
	Rate   qos.Rate
	MTU    int
	Faults Faults

	// LMC gives each InfiniBand port 2^LMC LIDs, each with a route of its own.
	// It is from 0 to 7.
	LMC int
	// ServiceLevels maps an InfiniBand QoS class to a service level, from 0 to
	// 15. Others get level 0. If it is nil, classes 1 to 3, which the named
	// classes have, get levels 1 to 3.
	ServiceLevels map[uint16]uint8
}

// Stats count what has happened on a whole fabric.
type Stats struct {
	// AddressLookups are resolutions of an IP address that no cache answered.
	AddressLookups int
	// PathQueries are requests to the subnet administrator for PathRecords.
	PathQueries int
	// ConnectRequests and SIDRRequests are the messages that hosts have sent to
	// open a connection and to find a datagram queue pair, repeats included.
	ConnectRequests, SIDRRequests int
	// Undeliverable are packets that had no route, or that nothing took at its end.
	Undeliverable int
}

// A Fabric is a simulated network.
type Fabric struct {
	cfg    Config
	start  time.Time
	admin  *responder.Responder
	filter atomic.Pointer[filter]

	// mu guards all that follows, and everything in the fabric's parts.
	mu       sync.Mutex
	closed   bool
	hosts    []*Host
	switches []*Switch
	links    []*Link
	byAddr   map[netip.Addr]*Port
	byLID    map[uint16]*Port
	nodes    uint64 // for GUIDs
	nextLID  int
	turn     int // of the choice among equal routes
	counters Stats
	captures map[*capture]struct{}
	traffic
	// news is what must be told to others once mu is released.
	news []func()
}

// New returns a fabric with nothing in it.
func New(cfg Config) *Fabric {
	cfg.Rate, cfg.MTU = cmp.Or(cfg.Rate, 100*qos.Gbps), cmp.Or(cfg.MTU, ib.MaxMTU)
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
		cfg: cfg, start: time.Now(), nextLID: managerLID + 1,
		byAddr: map[netip.Addr]*Port{}, byLID: map[uint16]*Port{}, captures: map[*capture]struct{}{},
	}
	f.admin = responder.New(subnet{f}, f.fromAdmin)
	return f
}

// Pair returns a fabric with the hosts "a" and "b", and rails between them that
// share nothing. Rail r, from 1, is the switch "rail<r>" and a device at each
// host, with the addresses 10.r.0.1 and 10.r.0.2.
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
	c := read(f, &f.counters)
	c.PathQueries = f.admin.Requests(samad.AttrPath)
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
				if client := p.client; client != nil {
					f.tell(func() { _ = client.Close() }) // Closing its queue cannot fail.
				}
			}
		}
	})
}

// change runs edit under the lock, and then spreads the news of it.
func (f *Fabric) change(edit func()) {
	var news []func()
	f.locked(func() {
		edit()
		f.sweep()
		news, f.news = f.news, nil
	})
	for _, tell := range news {
		tell()
	}
}

func (f *Fabric) tell(news func()) { f.news = append(f.news, news) }

func (f *Fabric) locked(run func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	run()
}

func read[T any](f *Fabric, v *T) T {
	f.mu.Lock()
	defer f.mu.Unlock()
	return *v
}

// newGUID returns a locally administered GUID with room for port numbers.
func (f *Fabric) newGUID() uint64 {
	f.nodes++
	return 0x02<<56 | f.nodes<<8
}

func check(ok bool, format string, args ...any) {
	if !ok {
		panic("simfabric: " + fmt.Sprintf(format, args...))
	}
}

func checkRate(r qos.Rate) { check(r > 0, "a rate of %d bits a second is not positive", int64(r)) }

func checkMTU(n int) {
	check(n > 0 && ib.FitMTU(n) == n, "MTU %d is not 256, 512, 1024, 2048 or 4096", n)
}
