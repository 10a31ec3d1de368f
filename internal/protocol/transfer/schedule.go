package transfer

import (
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

// This file decides what each rail posts.
//
// A rail takes slices while it has less than a window in flight, from the transfers in turn. It leaves
// a slice to the others if they would finish it sooner, even with all else that is waiting. So a large
// batch fills every rail, and its tail and any small transfer take the quickest.

// wakeRailsLocked makes the rails that have room look for work.
func (p *peer) wakeRailsLocked() {
	for r := range p.openRailsLocked {
		if p.runnable.len > 0 && r.hasRoom() {
			r.qp.Interrupt()
		}
	}
}

func (r *rail) hasRoom() bool {
	return r.postedBytes < r.meter.window() && r.caps.SendDepth-r.postedRequests >= r.maxSliceRequests()
}

// maxSliceRequests bounds the requests of one slice, with the Read that ends a Write.
func (r *rail) maxSliceRequests() int { return max(r.caps.SendDepth/slicesPerWindow, 2) }

// fillLocked prepares the requests of as many slices as r should take.
func (p *peer) fillLocked(r *rail, now time.Time) {
	for other := range p.openRailsLocked {
		if other.standing() > r.standing() && !other.hasRefused {
			return
		}
	}
	for passed := 0; passed < p.runnable.len && r.hasRoom() && r.err == nil; {
		t := p.runnable.turn()
		ready, err := p.canCarryLocked(r, t)
		if err == nil && ready && !p.leavesToOthersLocked(r, t, now) {
			passed = 0
			if err := p.addSliceLocked(r, t, now); err != nil {
				p.closeLocked(err)
			}
			continue
		}
		passed++
		if err != nil && !p.anyCouldCarryLocked(t) {
			p.stopLocked(t, fmt.Errorf("no rail can carry it: %v: %w", r.path, err))
			passed = 0
		}
	}
}

// obstacle returns why r can never carry t, if that is known.
func (r *rail) obstacle(t *transfer) error {
	if keys := &t.grant.keys[r.slot.index]; keys.rail == r.id && keys.err != nil {
		return keys.err
	}
	_, err := t.pool.registrationOn(r.qp.device)
	return err
}

// canCarryLocked reports whether r has the keys for t, and asks for them if nobody has.
func (p *peer) canCarryLocked(r *rail, t *transfer) (bool, error) {
	if err := r.obstacle(t); err != nil {
		if !r.hasRefused {
			r.hasRefused = true
			r.slot.err = err
			p.notifyLocked(r.slot)
			p.wakeRailsLocked()
		}
		return false, err
	}
	keys := &t.grant.keys[r.slot.index]
	if keys.rail < r.id {
		*keys = railKeys{rail: r.id}
		p.out.send(header{kind: kindAskKeys, grant: t.grant.id, id: r.id}, nil)
	}
	return keys.rail == r.id && keys.extents != nil, nil
}

// anyCouldCarryLocked reports whether some rail may carry t, or is about to be dialed.
func (p *peer) anyCouldCarryLocked(t *transfer) bool {
	return slices.ContainsFunc(p.slots, func(s *slot) bool {
		if s.rail == nil {
			return s.control.State.Works() && s.failures <= 1
		}
		return s.rail.err != nil || s.rail.obstacle(t) == nil
	})
}

// leavesToOthersLocked reports whether other rails would finish the next slice of t sooner than r.
// If so, it wakes the quickest.
func (p *peer) leavesToOthersLocked(r *rail, t *transfer, now time.Time) bool {
	// Every rail has to compare by the same size, or each could leave the slice to another.
	size := min(t.unsentBytes, minWindow)
	var quickest *rail
	soonest, backlog, rate := math.Inf(1), float64(p.unsentBytes), 0.0
	for other := range p.openRailsLocked {
		if other == r || other.standing() < r.standing() || other.obstacle(t) != nil {
			continue
		}
		backlog += float64(other.postedBytes)
		rate += other.rateFor(t.pool.numa)
		if finish := other.predictFinish(size, t.pool.numa, now); finish < soonest {
			quickest, soonest = other, finish
		}
	}
	if quickest == nil || r.predictFinish(size, t.pool.numa, now) <= max(soonest, backlog/rate) {
		return false
	}
	if quickest.hasRoom() {
		quickest.qp.Interrupt()
	}
	return true
}

// rateFor returns the bytes a second that r is expected to carry for memory on the given node.
func (r *rail) rateFor(memory qos.NUMANode) float64 {
	if adapter := r.path.NUMANode; memory.Known() && adapter.Known() && memory != adapter {
		return r.meter.rate / farPenalty
	}
	return r.meter.rate
}

// predictFinish returns the seconds in which r would finish size more bytes. A rail that is late is
// expected to be as late again. One that is idle is expected to be faster and faster, until it is
// given a slice that shows whether it still is slow.
func (r *rail) predictFinish(size int, memory qos.NUMANode, now time.Time) float64 {
	delay, rate := r.meter.roundTrip, r.rateFor(memory)
	switch silence := now.Sub(r.meter.heardAt); {
	case r.slices.Len() > 0:
		delay = max(delay, silence)
	case r.meter.measured:
		rate = math.Ldexp(rate, int(min(silence/rateDoubling, maxRateDoublings)))
	}
	return delay.Seconds() + float64(r.postedBytes+size)/rate
}

// addSliceLocked makes a slice of the front of t's next span, and appends its requests to r's.
func (p *peer) addSliceLocked(r *rail, t *transfer, now time.Time) error {
	registered, err := t.pool.registrationOn(r.qp.device)
	if err != nil {
		p.abandonLocked(r, err) // the device has just been removed
		return nil
	}
	rest := &t.unsent[len(t.unsent)-1]
	s := slice{span: *rest, transfer: t}
	s.bytes = 0
	limit := min(rest.bytes, r.meter.window()/slicesPerWindow, maxSlice, r.caps.MaxMessage)
	for s.bytes < limit && s.requests < r.maxSliceRequests()-1 {
		n, err := r.addRequest(t, *rest, limit-s.bytes, registered)
		if err != nil {
			return err
		}
		s.bytes += n
		s.requests++
		rest.bytes -= n
		rest.offset += n
		if rest.offset == t.blocks[rest.block].Len {
			rest.block, rest.offset = rest.block+1, 0
		}
	}
	if t.right == verbs.RemoteWrite {
		r.appendRequest(verbs.OpRead, r.qp.proofs.sink.Segment(0, 1), r.proof)
		s.requests++
	}
	s.sample = r.meter.post(r.slices.Len() == 0, now)
	r.slices.Push(s)
	last := &r.requests[len(r.requests)-1]
	last.ID, last.Flags = r.completed+uint64(r.slices.Len()), verbs.Signaled

	r.postedRequests += s.requests
	r.postedBytes += s.bytes
	t.posted++
	t.grant.posted++
	t.unsentBytes -= s.bytes
	p.unsentBytes -= s.bytes
	if rest.bytes == 0 {
		t.unsent = t.unsent[:len(t.unsent)-1]
	}
	if t.unsentBytes == 0 {
		p.runnable.remove(t)
	}
	p.checkSoonLocked()
	return nil
}

// addRequest appends the request for the front of s, of at most limit bytes, and returns its length.
// A request ends where a block, a range or a region does.
func (r *rail) addRequest(t *transfer, s span, limit int, registered *registration) (int, error) {
	b := &t.blocks[s.block]
	there := t.grant.locate(b.Remote + s.offset)
	e := t.grant.keys[r.slot.index].extentAt(there.Offset)
	if e == nil {
		return 0, violation("keys that do not cover its lease")
	}
	n := min(limit, b.Len-s.offset, there.Len, e.End()-there.Offset)

	var segment verbs.Segment
	here := b.Local + s.offset
	if registered != nil {
		part := registered.partAt(here)
		n = min(n, part.End()-here)
		segment.Key = part.local.LocalKey
	}
	segment.Buf = t.pool.memory.buf[here : here+n]

	op, target := verbs.OpWrite, e.write
	if t.right == verbs.RemoteRead {
		op, target = verbs.OpRead, e.read
	}
	target.addr += uint64(there.Offset - e.Offset)
	r.appendRequest(op, segment, target)
	return n, nil
}

func (r *rail) appendRequest(op verbs.Op, local verbs.Segment, target remote) {
	r.segments = append(r.segments, local)
	segments := r.segments[len(r.segments)-1:]
	request := verbs.SendWR{Op: op, Segments: segments, RemoteAddr: target.addr, RemoteKey: target.key}
	r.requests = append(r.requests, request)
}

// roundTripLocked returns the longest round trip of any path.
func (p *peer) roundTripLocked() (longest time.Duration) {
	for _, s := range p.slots {
		longest = max(longest, s.control.RoundTrip)
		if s.rail != nil {
			longest = max(longest, s.rail.meter.roundTrip)
		}
	}
	return min(longest, p.node.config.Options.Timeout())
}
