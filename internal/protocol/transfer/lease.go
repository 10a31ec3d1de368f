package transfer

import (
	"cmp"
	"context"
	"crypto/rand"
	"math"
	"net"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/base/ring"
	"github.com/rdmaconn/rdmaconn/internal/base/wakeup"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A Lease lends ranges of a pool.
type Lease struct {
	pool   *Pool
	ticket Ticket
	// layout has the ranges in their order, as a grant carries them. covered has the same bytes
	// in the pool's order.
	layout  []byte
	covered []verbs.Range

	// noticed has a value while there may be a notice. ended is closed once the lease has been
	// revoked and has no hold.
	noticed, ended chan struct{}

	// owner.mu guards the fields below.
	revoked bool
	holds   map[*hold]struct{}
	notices ring.Queue[Notice]
	// unsizedReads and unsizedWrites count the notices for which there was no room.
	unsizedReads, unsizedWrites int
}

// A Notice reports a finished transfer. Len is -1 if it has not been kept.
type Notice struct {
	Right verbs.Access
	Len   int
}

// NewLease lends ranges of p, with a ticket that leads to self.
func NewLease[R ~struct{ Offset, Len int }](p *Pool, self Target, rights verbs.Access, ranges []R) (*Lease, error) {
	switch {
	case len(ranges) > maxRanges:
		return nil, overLimit("ranges in a lease", maxRanges)
	case rights&verbs.RemoteWrite != 0 && !p.memory.writable:
		return nil, errReadOnly
	}
	l := &Lease{pool: p, noticed: make(chan struct{}, 1), ended: make(chan struct{})}
	l.ticket = Ticket{Target: self, Rights: rights}
	joined := make([]verbs.Range, 0, len(ranges))
	for i, given := range ranges {
		r := verbs.Range(given)
		if !fits(r.Offset, r.Len, p.Len()) || r.Len > math.MaxInt-l.ticket.Size {
			return nil, invalid("range %d, of %d bytes at %d, is outside a pool of %d", i, r.Len, r.Offset, p.Len())
		}
		l.ticket.Size += r.Len
		switch last := len(joined) - 1; {
		case r.Len == 0:
		case last >= 0 && joined[last].End() == r.Offset:
			joined[last].Len += r.Len
		default:
			joined = append(joined, r)
		}
	}
	if len(joined) == 0 {
		return nil, invalid("a lease of no bytes")
	}
	l.layout = make([]byte, 0, len(joined)*rangeLen)
	for _, r := range joined {
		l.layout = appendRange(l.layout, r)
	}
	l.covered = union(joined)
	rand.Read(l.ticket.secret[:])
	return l, p.node.owner.addLease(l)
}

// union sorts ranges, and joins those that touch or overlap.
func union(ranges []verbs.Range) []verbs.Range {
	slices.SortFunc(ranges, func(a, b verbs.Range) int { return cmp.Compare(a.Offset, b.Offset) })
	joined := ranges[:1]
	for _, r := range ranges[1:] {
		if last := &joined[len(joined)-1]; r.Offset <= last.End() {
			last.Len = max(last.Len, r.End()-last.Offset)
		} else {
			joined = append(joined, r)
		}
	}
	return joined
}

func (o *owner) addLease(l *Lease) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	select {
	case <-l.pool.closing:
		return net.ErrClosed
	default:
	}
	if len(o.leases) == maxLeases {
		return overLimit("leases that have not been revoked", maxLeases)
	}
	o.leases[l.ticket.secret] = l
	l.pool.leases[l] = struct{}{}
	return nil
}

// Ticket returns the lease's ticket.
func (l *Lease) Ticket() Ticket { return l.ticket }

func (l *Lease) addNoticeLocked(n Notice) {
	switch {
	case l.notices.Len() < maxNotices && l.unsizedReads+l.unsizedWrites == 0:
		l.notices.Push(n)
	case n.Right == verbs.RemoteRead:
		l.unsizedReads++
	default:
		l.unsizedWrites++
	}
	wakeup.Send(l.noticed)
}

func (l *Lease) takeNotice() (n Notice, ok bool) {
	o := &l.pool.node.owner
	o.mu.Lock()
	defer o.mu.Unlock()
	switch {
	case l.notices.Len() > 0:
		n = l.notices.Pop()
	case l.unsizedWrites > 0:
		l.unsizedWrites--
		n = Notice{Right: verbs.RemoteWrite, Len: -1}
	case l.unsizedReads > 0:
		l.unsizedReads--
		n = Notice{Right: verbs.RemoteRead, Len: -1}
	default:
		return Notice{}, false
	}
	wakeup.Send(l.noticed) // another goroutine may be waiting for the next
	return n, true
}

// Wait returns the next notice. After the last one of a lease that has ended, it fails with ErrRevoked.
func (l *Lease) Wait(ctx context.Context) (Notice, error) {
	for ended := false; ; {
		if n, ok := l.takeNotice(); ok {
			return n, nil
		}
		if ended {
			return Notice{}, ErrRevoked
		}
		select {
		case <-l.noticed:
		case <-l.ended:
			ended = true
		case <-ctx.Done():
			return Notice{}, ctx.Err()
		}
	}
}
