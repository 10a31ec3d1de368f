package simfabric

import (
	"cmp"
	"container/heap"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/qos"
)

const (
	// sendGranularity is the resolution of a link's pacing. Packets that it sends
	// within one such interval leave together, which saves a timer for each.
	sendGranularity = 20 * time.Microsecond
	// These are the times and sizes that the comments of Faults give.
	defaultQueueTime  = 10 * time.Millisecond
	defaultQueueBytes = 64 << 10
	reorderTime       = 100 * time.Microsecond
	// maxSpare bounds the packets that are kept for reuse.
	maxSpare = 2048
)

// A packet is a packet in flight. Times are measured from the fabric's start.
type packet struct {
	data   []byte
	src    *Port
	source netip.Addr
	// route is the route as the sender gave it.
	route   softib.Route
	corrupt bool
	// via is the direction that the packet is crossing, and due is when it reaches
	// the far end. If via is nil, the packet is still at src, and leaves at due.
	via *Direction
	due time.Duration
	// seq orders the packets that are due at the same time.
	seq uint64
	// hash chooses among equal routes at the next switch.
	hash int
	// inDevice means that the packet has reached its port, and is crossing the PCIe link.
	inDevice bool
}

// traffic holds the packets in flight, and the timer that moves them.
type traffic struct {
	inFlight packetHeap
	spare    []*packet // for clone to reuse
	seq      uint64    // of the packet that was scheduled last
	timer    *time.Timer
	// timerDue is when timer fires, or 0 if it is not set.
	timerDue time.Duration
}

// A packetHeap is a heap.Interface with the packet that is due first on top.
type packetHeap []*packet

func (h packetHeap) Len() int      { return len(h) }
func (h packetHeap) Swap(i, j int) { h[i], h[j] = h[j], h[i] }
func (h *packetHeap) Push(x any)   { *h = append(*h, x.(*packet)) }

func (h packetHeap) Less(i, j int) bool {
	if h[i].due != h[j].due {
		return h[i].due < h[j].due
	}
	return h[i].seq < h[j].seq
}

func (h *packetHeap) Pop() any {
	last := len(*h) - 1
	p := (*h)[last]
	(*h)[last] = nil
	*h = (*h)[:last]
	return p
}

// clone returns a copy of p with bytes of its own.
func (t *traffic) clone(p *packet) *packet {
	var c *packet
	if last := len(t.spare) - 1; last >= 0 {
		c = t.spare[last]
		t.spare = t.spare[:last]
	} else {
		c = new(packet)
	}
	data := c.data[:0]
	data = append(data, p.data...)
	*c = *p
	c.data = data
	return c
}

// free keeps p for reuse. The caller must not use it again.
func (t *traffic) free(p *packet) {
	if len(t.spare) < maxSpare {
		t.spare = append(t.spare, p)
	}
}

// schedule has p take its next step at the given time.
func (t *traffic) schedule(p *packet, due time.Duration) {
	t.seq++
	p.due, p.seq = due, t.seq
	heap.Push(&t.inFlight, p)
}

func (t *traffic) stopTraffic() {
	if t.timer != nil {
		t.timer.Stop()
	}
	t.inFlight, t.spare = nil, nil
}

func (f *Fabric) now() time.Duration { return time.Since(f.start) }

// launch sends a copy of p, which leaves its port at the given time.
func (f *Fabric) launch(p *packet, at time.Duration) {
	p.hash = f.routeHash(p.source, p.route)
	f.record(p)
	d := p.src.device
	// A packet that a filter delays takes its turn now, so that it holds up no other.
	now := min(at, f.now())
	f.schedule(f.clone(p), at-now+d.crossPCIe(&d.sendingUntil, len(p.data), now))
}

// routeHash returns the number by which switches choose among equal routes. On
// Ethernet it is the same in both directions.
func (f *Fabric) routeHash(source netip.Addr, r softib.Route) int {
	if f.cfg.Kind == InfiniBand {
		return int(r.RemoteLID)
	}
	return int(source.As16()[15]) + int(r.Addr.As16()[15]) + int(r.FlowLabel)
}

// destination returns the port that a route leads to, or nil.
func (f *Fabric) destination(r softib.Route) *Port {
	if f.cfg.Kind == InfiniBand {
		return f.portWithLID(r.RemoteLID)
	}
	return f.byAddr[r.Addr]
}

// advance forwards every packet that is due, and sets the timer for the next one.
// It may release the lock, through forward.
func (f *Fabric) advance(now time.Duration) {
	for len(f.inFlight) > 0 && f.inFlight[0].due <= now {
		p := heap.Pop(&f.inFlight).(*packet)
		if !f.forward(p) {
			f.free(p)
		}
	}
	if len(f.inFlight) == 0 {
		return
	}
	if f.timerDue != 0 && f.timerDue <= f.inFlight[0].due {
		return // The timer already fires early enough.
	}
	f.timerDue = f.inFlight[0].due
	if f.timer == nil {
		f.timer = time.AfterFunc(f.timerDue-now, f.onTimer)
	} else {
		f.timer.Reset(f.timerDue - now)
	}
}

func (f *Fabric) onTimer() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.timerDue = 0
	f.advance(f.now())
}

// forward moves p onto its next link, or delivers it. It reports whether p is
// still in use. It may release the lock, through Port.receive.
func (f *Fabric) forward(p *packet) bool {
	dst := f.destination(p.route)
	var next *Direction
	switch {
	case p.via == nil && dst == p.src:
		return dst.receive(p)
	case p.via == nil:
		next = &p.src.link.directions[0]
	case p.via.blocked(): // The link failed while the packet was on it.
		p.via.counters.Blocked++
		return false
	case dst == nil: // No port has the address, so the packet is undeliverable.
	case p.via.to == Node(dst) && dst.device.pcieRate != 0 && !p.inDevice:
		p.inDevice = true
		f.schedule(p, dst.device.crossPCIe(&dst.device.receivingUntil, len(p.data), p.due))
		return true
	case p.via.to == Node(dst):
		return dst.receive(p)
	default:
		if s, ok := p.via.to.(*Switch); ok {
			next, p.hash = s.nextHop(dst, p.hash)
		}
	}
	if next == nil {
		f.counters.Undeliverable++
		return false
	}
	return next.transmit(p)
}

// transmit puts p on the link and applies the link's faults. It returns false if
// the packet is dropped.
func (d *Direction) transmit(p *packet) bool {
	f := d.link.f
	x := &d.faults
	c := &d.counters
	size := len(p.data) + f.framingLen(p.source)
	c.Packets++
	c.Bytes += int64(size)

	// All the random numbers are drawn first, even for a packet that is then
	// dropped. The faults of later packets thus do not depend on timing.
	lost := d.chance(x.Loss)
	corrupt := d.chance(x.Corrupt)
	duplicated := d.chance(x.Duplicate)
	reordered := d.chance(x.Reorder)
	fixedDelay := min(x.Delay, maxDelay)
	delay := fixedDelay + d.randomDuration(min(x.Jitter, maxDelay))
	var reorderDelay time.Duration
	if reordered {
		reorderDelay = d.randomDuration(fixedDelay + reorderTime)
	}

	rate := min(d.link.rate, cmp.Or(x.Rate, d.link.rate))
	switch {
	case d.blocked():
		c.Blocked++
		return false
	case len(p.data) > d.link.mtu+ib.MaxOverhead:
		c.Oversized++
		return false
	case d.busyUntil-p.due > cmp.Or(x.Queue, max(defaultQueueTime, sendTime(defaultQueueBytes, rate))):
		c.Overflowed++
		return false
	}
	d.busyUntil = max(d.busyUntil, p.due) + sendTime(size, rate)
	if lost {
		c.Lost++
		return false
	}
	d.lastArrival = max(d.lastArrival, max(d.busyUntil.Truncate(sendGranularity), p.due)+delay)
	p.via = d
	if duplicated {
		c.Duplicated++
		f.schedule(f.clone(p), d.lastArrival)
	}
	if corrupt {
		c.Corrupted++
		p.corrupt = true
	}
	if reordered {
		c.Reordered++
	}
	f.schedule(p, d.lastArrival+reorderDelay)
	return true
}

// sendTime returns the time to transmit so many bytes. It rounds up, so that
// virtual time passes however fast the link is.
func sendTime(bytes int, rate qos.Rate) time.Duration {
	return time.Duration((int64(bytes)*8*int64(time.Second)-1)/int64(rate) + 1)
}

// framingLen returns the size of the headers and trailers that a link adds to a
// packet from source.
func (f *Fabric) framingLen(source netip.Addr) int {
	switch {
	case f.cfg.Kind == InfiniBand:
		return ib.LRHLen + ib.VCRCLen
	case source.Is4():
		return ethernetLen + ib.IPv4Len + ib.UDPLen
	}
	return ethernetLen + ib.IPv6Len + ib.UDPLen
}
