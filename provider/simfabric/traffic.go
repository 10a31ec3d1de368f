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
	// tick is the grain of a link's pace: the packets that it sends within one
	// leave together, which saves a timer for each.
	tick = 20 * time.Microsecond
	// The defaults that Faults speaks of.
	queueTime   = 10 * time.Millisecond
	queueBytes  = 64 << 10
	reorderTime = 100 * time.Microsecond
	// maxSpare bounds the packets that are kept for reuse.
	maxSpare = 2048
)

// A packet is on its way. Times are since the fabric's start.
type packet struct {
	data   []byte
	src    *Port
	source netip.Addr
	// route is the sender's.
	route   softib.Route
	corrupt bool
	// It reaches the end of via at due, or leaves src then if via is nil.
	via  *Direction
	due  time.Duration
	seq  uint64
	pick int
}

// traffic is the packets in flight.
type traffic struct {
	flight flight
	spare  []*packet
	seq    uint64
	timer  *time.Timer
	// alarm is when timer fires, or 0.
	alarm time.Duration
}

type flight []*packet

func (h flight) Len() int      { return len(h) }
func (h flight) Swap(i, j int) { h[i], h[j] = h[j], h[i] }
func (h *flight) Push(x any)   { *h = append(*h, x.(*packet)) }

func (h flight) Less(i, j int) bool {
	return h[i].due < h[j].due || h[i].due == h[j].due && h[i].seq < h[j].seq
}

func (h *flight) Pop() any {
	last := len(*h) - 1
	p := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	return p
}

// clone returns a copy of p with bytes of its own.
func (t *traffic) clone(p *packet) *packet {
	var c *packet
	if last := len(t.spare) - 1; last >= 0 {
		c, t.spare = t.spare[last], t.spare[:last]
	} else {
		c = new(packet)
	}
	data := c.data[:0]
	data = append(data, p.data...)
	*c = *p
	c.data = data
	return c
}

func (t *traffic) free(p *packet) {
	if len(t.spare) < maxSpare {
		t.spare = append(t.spare, p)
	}
}

func (t *traffic) schedule(p *packet, due time.Duration) {
	t.seq++
	p.due, p.seq = due, t.seq
	heap.Push(&t.flight, p)
}

func (t *traffic) stopTraffic() {
	if t.timer != nil {
		t.timer.Stop()
	}
	t.flight, t.spare = nil, nil
}

func (f *Fabric) now() time.Duration { return time.Since(f.start) }

// launch sends a copy of p, which leaves its port at the given time.
func (f *Fabric) launch(p *packet, at time.Duration) {
	p.pick = f.pick(p.source, p.route)
	f.record(p)
	f.schedule(f.clone(p), at)
}

// pick returns what switches choose among equal routes by. On Ethernet it is the
// same both ways.
func (f *Fabric) pick(source netip.Addr, r softib.Route) int {
	if f.cfg.Kind == InfiniBand {
		return int(r.RemoteLID)
	}
	return int(source.As16()[15]) + int(r.Addr.As16()[15]) + int(r.FlowLabel)
}

// destination returns the port that a route leads to, or nil.
func (f *Fabric) destination(r softib.Route) *Port {
	if f.cfg.Kind == InfiniBand {
		return f.owner(r.RemoteLID)
	}
	return f.byAddr[r.Addr]
}

// advance moves on every packet that is due, and sets the timer for the next.
func (f *Fabric) advance(now time.Duration) {
	for len(f.flight) > 0 && f.flight[0].due <= now {
		if p := heap.Pop(&f.flight).(*packet); !f.forward(p) {
			f.free(p)
		}
	}
	if len(f.flight) == 0 || f.alarm != 0 && f.alarm <= f.flight[0].due {
		return
	}
	f.alarm = f.flight[0].due
	if f.timer == nil {
		f.timer = time.AfterFunc(f.alarm-now, f.ring)
	} else {
		f.timer.Reset(f.alarm - now)
	}
}

func (f *Fabric) ring() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.alarm = 0
	f.advance(f.now())
}

// forward takes p a step further, and reports whether it is still in use.
func (f *Fabric) forward(p *packet) bool {
	dst := f.destination(p.route)
	var next *Direction
	switch {
	case p.via == nil && dst == p.src:
		return dst.take(p)
	case p.via == nil:
		next = &p.src.link.ways[0]
	case p.via.blocked(): // while the packet was on the link
		p.via.counters.Blocked++
		return false
	case dst == nil:
	case p.via.to == Node(dst):
		return dst.take(p)
	default:
		if s, ok := p.via.to.(*Switch); ok {
			next, p.pick = s.next(dst, p.pick)
		}
	}
	if next == nil {
		f.counters.Undeliverable++
		return false
	}
	return next.carry(p)
}

// carry puts p on the link, and reports whether it will come off it.
func (d *Direction) carry(p *packet) bool {
	f, x, c := d.link.f, &d.faults, &d.counters
	size := len(p.data) + f.framing(p.source)
	c.Packets++
	c.Bytes += int64(size)

	// The dice are thrown first, so that they do not depend on timing.
	lost, corrupt, twice, held := d.chance(x.Loss), d.chance(x.Corrupt), d.chance(x.Duplicate), d.chance(x.Reorder)
	delay, extra := x.Delay+d.upTo(x.Jitter), time.Duration(0)
	if held {
		extra = d.upTo(x.Delay + reorderTime)
	}

	rate := min(d.link.rate, cmp.Or(x.Rate, d.link.rate))
	switch {
	case d.blocked():
		c.Blocked++
		return false
	case len(p.data) > d.link.mtu+ib.MaxOverhead:
		c.Oversized++
		return false
	case d.busy-p.due > cmp.Or(x.Queue, max(queueTime, sendTime(queueBytes, rate))):
		c.Overflowed++
		return false
	}
	d.busy = max(d.busy, p.due) + sendTime(size, rate)
	if lost {
		c.Lost++
		return false
	}
	d.last = max(d.last, max(d.busy.Truncate(tick), p.due)+delay)
	p.via = d
	if twice {
		c.Duplicated++
		f.schedule(f.clone(p), d.last)
	}
	if corrupt {
		c.Corrupted++
		p.corrupt = true
	}
	if held {
		c.Reordered++
	}
	f.schedule(p, d.last+extra)
	return true
}

// sendTime rounds up, so that virtual time passes however fast the link.
func sendTime(bytes int, rate qos.Rate) time.Duration {
	return time.Duration((int64(bytes)*8*int64(time.Second)-1)/int64(rate) + 1)
}

// framing returns the bytes that a link adds to a packet from source.
func (f *Fabric) framing(source netip.Addr) int {
	switch {
	case f.cfg.Kind == InfiniBand:
		return ib.LRHLen + ib.VCRCLen
	case source.Is4():
		return ethernetLen + ib.IPv4Len + ib.UDPLen
	}
	return ethernetLen + ib.IPv6Len + ib.UDPLen
}
