package stream

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// The kinds of device that the stream must fit.
var models = map[string]verbs.Caps{
	"infiniband": {
		Limits:   verbs.Limits{SendDepth: SendDepth, RecvDepth: 128, MaxInline: 64},
		Features: verbs.Features{Immediate: true, Offloaded: true},
	},
	"iwarp": {
		Limits:   verbs.Limits{SendDepth: 128, RecvDepth: 128, MaxInline: 80},
		Features: verbs.Features{Offloaded: true},
		Quirks:   verbs.Quirks{EarlyCompletion: true},
	},
	"minimal": {
		Limits: verbs.Limits{SendDepth: 40, RecvDepth: 32},
		Quirks: verbs.Quirks{EarlyCompletion: true},
	},
	"software": {
		Limits:   verbs.Limits{SendDepth: 128, RecvDepth: 128, MaxInline: 1 << 20},
		Features: verbs.Features{Unregistered: true},
		Quirks:   verbs.Quirks{EarlyCompletion: true},
	},
}

// A modelQP is as strict as the contract allows: it reads posted memory as
// late as it can, and fails on any overrun or unregistered byte.
type modelQP struct {
	caps   verbs.Caps
	domain *countingDomain
	peer   *modelQP
	wire   *modelWire

	sends       []verbs.SendWR
	unacked     []verbs.SendWR // requests that have arrived, whose acks are on their way
	acked       uint64
	ackedAt     time.Time
	busyUntil   time.Time // when the link will have sent all that was posted
	slots       int       // of the send queue, in use
	unsignaled  int
	frees       []int // the slots that each send completion frees
	receives    []verbs.RecvWR
	completions []verbs.Completion
	interrupted bool
	err         error
}

// A modelWire carries both queue pairs' work, after a delay.
type modelWire struct {
	sync.Mutex
	changed sync.Cond
	rng     *rand.Rand
	cut     bool
	delay   time.Duration // each way
	rate    float64       // in bytes per second, or zero for no limit
	fault   error         // the first violation of the contract
}

func newModelPair(tb testing.TB, caps verbs.Caps, seed uint64) (a, b *modelQP) {
	w := &modelWire{rng: rand.New(rand.NewPCG(seed, 0))}
	w.changed.L = &w.Mutex
	a = &modelQP{caps: caps, domain: new(countingDomain), wire: w}
	b = &modelQP{caps: caps, domain: new(countingDomain), wire: w, peer: a}
	a.peer = b
	tb.Cleanup(func() {
		w.Lock()
		defer w.Unlock()
		require.NoError(tb, w.fault)
	})
	return a, b
}

func (q *modelQP) Caps() verbs.Caps     { return q.caps }
func (q *modelQP) Domain() verbs.Domain { return q.domain }
func (q *modelQP) Info() verbs.Info     { return verbs.Info{InitiatorDepth: 1} }

func (q *modelQP) Delivery() verbs.Delivery {
	q.wire.Lock()
	defer q.wire.Unlock()
	return verbs.Delivery{
		RoundTrip: 2 * q.wire.delay, Acked: q.acked, SinceAck: time.Since(q.ackedAt),
		Pending: len(q.sends)+len(q.unacked) > 0,
	}
}

func (q *modelQP) violate(format string, args ...any) {
	err := fmt.Errorf(format, args...)
	q.wire.fault = errors.Join(q.wire.fault, err)
	q.end(err)
}

func (q *modelQP) end(err error) {
	if q.err == nil {
		q.err, q.sends = err, nil
	}
	if q.peer.err == nil && !q.wire.cut {
		q.peer.err, q.peer.sends = verbs.ErrDisconnected, nil
	}
	q.wire.changed.Broadcast()
}

func (q *modelQP) PostSend(wrs []verbs.SendWR) error {
	q.wire.Lock()
	defer q.wire.Unlock()
	q.slots += len(wrs)
	if q.slots > q.caps.SendDepth && q.err == nil {
		q.violate("%d sends posted", q.slots)
	}
	if q.err != nil {
		return q.err
	}
	for _, wr := range wrs {
		wr.Segments = slices.Clone(wr.Segments)
		if wr.Flags&verbs.Inline != 0 {
			if verbs.Len(wr.Segments) > q.caps.MaxInline {
				q.violate("too much inline data")
			}
			wr.Segments[0].Buf = slices.Clone(wr.Segments[0].Buf)
		}
		q.sends = append(q.sends, wr)
		jitter := time.Duration(q.wire.rng.IntN(50)) * time.Microsecond
		time.AfterFunc(q.timeToSend(verbs.Len(wr.Segments))+q.wire.delay+jitter, q.carryOne)
	}
	return nil
}

// timeToSend returns how long it is until n more bytes have left.
func (q *modelQP) timeToSend(n int) time.Duration {
	if q.wire.rate == 0 {
		return 0
	}
	wait := max(time.Until(q.busyUntil), 0) + time.Duration(float64(n)/q.wire.rate*float64(time.Second))
	q.busyUntil = time.Now().Add(wait)
	return wait
}

func (q *modelQP) carryOne() {
	q.wire.Lock()
	defer q.wire.Unlock()
	if q.err != nil || q.wire.cut {
		return
	}
	wr := q.sends[0]
	q.sends = q.sends[1:]
	var data []byte
	if len(wr.Segments) > 0 {
		data = wr.Segments[0].Buf
		if wr.Flags&verbs.Inline == 0 && !q.domain.holds(wr.Segments[0]) {
			q.violate("sending from unregistered memory")
			return
		}
	}
	if wr.Op != verbs.OpSend && len(data) > 0 {
		lease, err := q.peer.domain.Lease(wr.RemoteKey, wr.RemoteAddr, len(data), verbs.RemoteWrite)
		if err != nil {
			q.violate("write: %w", err)
			return
		}
		copy(lease.Buf, data)
		lease.Release()
	}
	if wr.Op == verbs.OpSend || wr.Op == verbs.OpWriteImm {
		if len(q.peer.receives) == 0 {
			q.violate("no receive is posted")
			return
		}
		recv := q.peer.receives[0]
		q.peer.receives = q.peer.receives[1:]
		done := verbs.Completion{ID: recv.ID, Op: verbs.OpRecvWriteImm, Len: uint32(len(data)), Imm: wr.Imm}
		if wr.Op == verbs.OpSend {
			done.Op = verbs.OpRecv
			copy(recv.Segments[0].Buf, data)
		}
		q.peer.completions = append(q.peer.completions, done)
	}
	q.wire.changed.Broadcast()
	q.unacked = append(q.unacked, wr)
	if q.wire.delay == 0 {
		q.ackOne()
		return
	}
	time.AfterFunc(q.wire.delay, func() {
		q.wire.Lock()
		defer q.wire.Unlock()
		if q.err == nil && !q.wire.cut {
			q.ackOne()
		}
	})
}

func (q *modelQP) ackOne() {
	wr := q.unacked[0]
	q.unacked = q.unacked[1:]
	q.acked++
	q.ackedAt = time.Now()
	q.unsignaled++
	if wr.Flags&verbs.Signaled != 0 {
		q.completions = append(q.completions, verbs.Completion{ID: wr.ID, Op: wr.Op})
		q.frees = append(q.frees, q.unsignaled)
		q.unsignaled = 0
	}
	q.wire.changed.Broadcast()
}

func (q *modelQP) PostRecv(wrs []verbs.RecvWR) error {
	q.wire.Lock()
	defer q.wire.Unlock()
	for _, wr := range wrs {
		q.receives = append(q.receives, verbs.RecvWR{ID: wr.ID, Segments: slices.Clone(wr.Segments)})
	}
	if len(q.receives) > q.caps.RecvDepth {
		q.violate("%d receives posted", len(q.receives))
	}
	return nil
}

func (q *modelQP) Poll(cs []verbs.Completion) (int, error) {
	q.Interrupt()
	return q.Wait(cs)
}

func (q *modelQP) Wait(cs []verbs.Completion) (int, error) {
	q.wire.Lock()
	defer q.wire.Unlock()
	for len(q.completions) == 0 && q.err == nil && !q.interrupted {
		q.wire.changed.Wait()
	}
	q.interrupted = false
	if len(q.completions) == 0 {
		return 0, q.err
	}
	n := copy(cs, q.completions)
	q.completions = q.completions[n:]
	for _, c := range cs[:n] {
		if !c.Op.IsRecv() {
			q.slots -= q.frees[0]
			q.frees = q.frees[1:]
		}
	}
	return n, nil
}

func (q *modelQP) Interrupt() {
	q.wire.Lock()
	defer q.wire.Unlock()
	q.interrupted = true
	q.wire.changed.Broadcast()
}

func (q *modelQP) Close() error {
	q.wire.Lock()
	defer q.wire.Unlock()
	q.end(net.ErrClosed)
	return nil
}

// shape gives the link a round trip, and a rate in bytes per second unless that is zero.
func (w *modelWire) shape(roundTrip time.Duration, rate float64) {
	w.Lock()
	defer w.Unlock()
	w.delay = roundTrip / 2
	w.rate = rate
}

func (w *modelWire) cutLink() {
	w.Lock()
	defer w.Unlock()
	w.cut = true
}

// A countingDomain knows what is registered, and can refuse more.
type countingDomain struct {
	softmem.Domain
	mu    sync.Mutex
	sizes map[uint32]int
	limit int
	// allocs counts the calls of Alloc.
	allocs int
	// Each Alloc waits for allocGate and each Close for closeGate, unless it is nil.
	allocGate, closeGate chan struct{}
}

// block makes the calls that pass through gate wait, until the result is called.
func (d *countingDomain) block(gate *chan struct{}) (unblock func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	*gate = make(chan struct{})
	return sync.OnceFunc(func() { close(*gate) })
}

func (d *countingDomain) pass(gate *chan struct{}) {
	d.mu.Lock()
	open := *gate
	d.mu.Unlock()
	if open != nil {
		<-open
	}
}

func (d *countingDomain) Alloc(n int, access verbs.Access) (*verbs.Region, error) {
	d.pass(&d.allocGate)
	if used := d.registered(); d.limit > 0 && used+n > d.limit {
		return nil, &verbs.MemoryLimitError{Limit: int64(d.limit), Used: int64(used), Need: int64(n)}
	}
	r, err := d.Domain.Alloc(n, access)
	if err != nil {
		return nil, err
	}
	return d.count(r), nil
}

func (d *countingDomain) AllocSparse(access verbs.Access) (*verbs.Region, func()) {
	r, trim := d.Domain.AllocSparse(access)
	return d.count(r), trim
}

// count records r until it is closed.
func (d *countingDomain) count(r *verbs.Region) *verbs.Region {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.sizes == nil {
		d.sizes = make(map[uint32]int)
	}
	d.sizes[r.LocalKey] = len(r.Buf)
	d.allocs++
	revoke := r.Close
	r.Close = func() error {
		d.pass(&d.closeGate)
		clear(r.Buf) // as unmapping would lose it
		d.mu.Lock()
		defer d.mu.Unlock()
		delete(d.sizes, r.LocalKey)
		return revoke()
	}
	return r
}

func (d *countingDomain) holds(seg verbs.Segment) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.sizes[seg.Key] >= len(seg.Buf)
}

func (d *countingDomain) registered() (n int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, size := range d.sizes {
		n += size
	}
	return n
}
