package simfabric

import (
	"math/rand/v2"
	"time"

	"github.com/rdmaconn/rdmaconn/qos"
)

// Faults are what a link does to its packets, without the hosts being told. Each
// chance is from 0 to 1, and applies to each packet on each link that it crosses.
type Faults struct {
	// Loss is the chance that a packet is dropped, Corrupt that it arrives but
	// fails its CRC, and Duplicate that it arrives twice.
	Loss, Corrupt, Duplicate float64
	// Reorder is the chance that a packet is held back while others pass it. It is
	// held for up to Delay plus 100 µs.
	Reorder float64
	// Delay is the time to cross the link. Jitter is the most that is added to it
	// at random. Jitter does not reorder packets. Each counts as at most 24 hours.
	Delay, Jitter time.Duration
	// Rate, unless zero, limits the link to less than the rate that it reports.
	Rate qos.Rate
	// Queue is how long a packet may wait for a busy link before it is dropped.
	// The default is 10 ms, or the time for 64 KiB if that is longer.
	Queue time.Duration
}

// maxDelay bounds each delay of a packet, so that their sum cannot overflow.
const maxDelay = 24 * time.Hour

func (x Faults) check() {
	for _, chance := range []float64{x.Loss, x.Corrupt, x.Duplicate, x.Reorder} {
		check(chance >= 0 && chance <= 1, "a chance of %v is outside 0 to 1", chance)
	}
	check(min(x.Delay, x.Jitter, x.Queue) >= 0 && x.Rate >= 0, "faults with a negative time or rate: %+v", x)
}

// LinkStats count the packets on a link.
type LinkStats struct {
	// Packets and Bytes count all that was put on the link, whether or not it
	// arrived.
	Packets, Bytes int64
	// These count dropped packets: Lost by Faults.Loss, Blocked by a link or switch
	// that was cut or down, Overflowed by a full queue, and Oversized by the MTU.
	Lost, Blocked, Overflowed, Oversized int64
	// These count the effects of the Faults of the same names.
	Corrupted, Duplicated, Reordered int64
}

// A Node is one end of a link: a *[Port] or a *[Switch].
type Node interface {
	// String returns the name that the node has in a path's components.
	String() string
	working() bool
}

// A Link is a cable between a port and a switch, or between two switches.
type Link struct {
	f *Fabric
	// On a link between a port and a switch, directions[0] leaves the port.
	directions [2]Direction
	rate       qos.Rate
	mtu        int
	down       bool // set by Down

	// Fabric.updateRoutes keeps the fields below up to date.
	carrier bool // the link and both its ends are up, though it may be cut
	avoided bool // Reroute found the link cut, and it has not been mended since
	routed  bool // routes use the link: it has a carrier and is not avoided
}

// A Direction is one half of a link.
type Direction struct {
	link     *Link
	from, to Node
	// outPort and inPort are the port numbers at from and at to.
	outPort, inPort int
	cut             bool
	faults          Faults
	random          *rand.Rand
	counters        LinkStats
	// busyUntil is when the sender will have transmitted all that is queued.
	busyUntil time.Duration
	// lastArrival is when the latest packet arrives, not counting reordering. No
	// later packet may arrive before it.
	lastArrival time.Duration
}

func (f *Fabric) newLink(a, b Node) *Link {
	l := &Link{f: f, rate: f.cfg.Rate, mtu: f.cfg.MTU}
	ends := [2]Node{a, b}
	for _, end := range ends {
		if s, ok := end.(*Switch); ok {
			check(s.f == f, "switch %q belongs to another fabric", s.name)
			check(len(s.outbound) < maxPorts, "switch %q has %d links already", s.name, maxPorts)
		}
	}
	for i, from := range ends {
		d := &l.directions[i]
		d.link = l
		d.from, d.to = from, ends[1-i]
		d.faults = f.cfg.Faults
		// Each direction has a generator of its own, so that its faults do not
		// depend on the traffic elsewhere.
		d.random = rand.New(rand.NewPCG(f.cfg.Seed, uint64(2*len(f.links)+i)))
		switch from := from.(type) {
		case *Port:
			d.outPort = from.number
		case *Switch:
			from.outbound = append(from.outbound, d)
			d.outPort = len(from.outbound)
		}
		l.directions[1-i].inPort = d.outPort
	}
	f.links = append(f.links, l)
	return l
}

// From returns the direction that leaves n, which is one of the link's ends.
func (l *Link) From(n Node) *Direction { return &l.directions[l.end(n)] }

// To returns the direction that reaches n, which is one of the link's ends.
func (l *Link) To(n Node) *Direction { return &l.directions[1-l.end(n)] }

// end returns the index of the direction that leaves n.
func (l *Link) end(n Node) int {
	if l.directions[0].from == n {
		return 0
	}
	check(l.directions[1].from == n, "%v is at neither end of the link from %v to %v",
		n, l.directions[0].from, l.directions[0].to)
	return 1
}

// Cut makes the link drop every packet, in both directions. No host or switch is
// told.
func (l *Link) Cut() { l.f.locked(func() { l.directions[0].cut, l.directions[1].cut = true, true }) }

// Mend undoes Cut, in both directions.
func (l *Link) Mend() { l.f.change(func() { l.directions[0].cut, l.directions[1].cut = false, false }) }

// Down takes the link down, as if its cable were pulled. Unlike a cut, this is
// noticed at once: a host at its end is told, switches route round it, and an
// InfiniBand subnet sends traps.
func (l *Link) Down() { l.f.change(func() { l.down = true }) }

// Up undoes Down.
func (l *Link) Up() { l.f.change(func() { l.down = false }) }

// Impair replaces the faults of both directions.
func (l *Link) Impair(x Faults) {
	x.check()
	l.f.locked(func() { l.directions[0].faults, l.directions[1].faults = x, x })
}

// SetRate sets the speed that the link has and reports.
func (l *Link) SetRate(r qos.Rate) {
	checkRate(r)
	l.f.change(func() {
		l.rate = r
		l.f.announceLink(l)
	})
}

// SetMTU sets the largest payload that the link carries and reports: a power of
// two from 256 to 4096.
func (l *Link) SetMTU(n int) {
	checkMTU(n)
	l.f.change(func() {
		l.mtu = n
		l.f.announceLink(l)
	})
}

// Stats returns the sum of both directions' counters.
func (l *Link) Stats() LinkStats {
	a, b := l.directions[0].Stats(), l.directions[1].Stats()
	return LinkStats{
		Packets:    a.Packets + b.Packets,
		Bytes:      a.Bytes + b.Bytes,
		Lost:       a.Lost + b.Lost,
		Blocked:    a.Blocked + b.Blocked,
		Overflowed: a.Overflowed + b.Overflowed,
		Oversized:  a.Oversized + b.Oversized,
		Corrupted:  a.Corrupted + b.Corrupted,
		Duplicated: a.Duplicated + b.Duplicated,
		Reordered:  a.Reordered + b.Reordered,
	}
}

// Cut makes this direction drop every packet. No host or switch is told.
func (d *Direction) Cut() { d.link.f.locked(func() { d.cut = true }) }

// Mend undoes Cut.
func (d *Direction) Mend() { d.link.f.change(func() { d.cut = false }) }

// Impair replaces the direction's faults.
func (d *Direction) Impair(x Faults) {
	x.check()
	d.link.f.locked(func() { d.faults = x })
}

// Stats returns the direction's counters.
func (d *Direction) Stats() LinkStats { return readLocked(d.link.f, &d.counters) }

// blocked reports whether the direction drops every packet, because it or one of
// its ends is cut or down.
func (d *Direction) blocked() bool {
	isCut := func(n Node) bool {
		s, ok := n.(*Switch)
		return ok && s.cut
	}
	return d.cut || !d.link.carrier || isCut(d.from) || isCut(d.to)
}

// chance returns true with probability p. It draws no random number if p is zero.
func (d *Direction) chance(p float64) bool { return p > 0 && d.random.Float64() < p }

// randomDuration returns a duration from 1 ns to most. If most is zero, it returns
// zero and draws no random number.
func (d *Direction) randomDuration(most time.Duration) time.Duration {
	if most == 0 {
		return 0
	}
	return time.Duration(d.random.Int64N(int64(most))) + 1
}
