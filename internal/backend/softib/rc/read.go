package rc

import (
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// Nothing acknowledges the responses to a Read, so nothing slows them. Our own
// requests are for promptRead bytes at most, which are sent at once. Longer ones
// are answered in bursts, which shrink when the peer has to ask again.
const (
	promptRead   = 256 << 10
	paceInterval = 250 * time.Microsecond
)

// A read is a peer's Read request, which owns sequence numbers first to end.
type read struct {
	first, end uint64
	addr       uint64
	key        uint32
	length     int
	// The responses that began at start have reached next.
	start, next uint64
	repeated    bool
}

func (q *QP) newRead(now time.Duration, p *ib.Packet) {
	if q.unanswered > 0 && q.unanswered == q.p.ResponderDepth && q.reads.at(0).repeated {
		q.unanswered-- // the peer has had the first answer after all
	}
	switch {
	case q.unanswered >= q.p.ResponderDepth:
		q.invalid("the peer has more Reads in flight than the depth of %d", q.p.ResponderDepth)
		return
	case p.Length > MaxMessage:
		q.invalid("the peer asked to read %d bytes, over the limit of %d", p.Length, MaxMessage)
		return
	case q.reads.n == q.p.ResponderDepth:
		q.reads.pop()
	}
	seq := q.expected
	q.expected += q.packets(int(p.Length))
	q.msn++
	*q.reads.push() = read{
		first: seq, start: seq, next: seq, end: q.expected,
		addr: p.Addr, key: p.Key, length: int(p.Length),
	}
	// The response stands for an acknowledgement of all before it.
	q.owed, q.unacked = owedNothing, 0
	if q.unanswered++; q.unanswered == 1 {
		q.respond(now)
	}
}

// repeatRead answers again from seq, if that is within a Read that it remembers.
// It goes by what it remembers, not by what the duplicate says.
func (q *QP) repeatRead(now time.Duration, seq uint64, p *ib.Packet) {
	for i := range q.reads.n {
		r := q.reads.at(i)
		if seq < r.first || seq >= r.end || p.Key != r.key {
			continue
		}
		r.start, r.next, r.repeated = seq, seq, true
		if r.length > promptRead {
			q.burst = max(q.burst/2, minWindow)
		}
		// Later Reads that were answered stay so until they are asked for again.
		q.unanswered = max(q.unanswered, q.reads.n-i)
		q.respond(now)
		return
	}
}

// repeatLastResponse stands in for an acknowledgement if the latest request was a
// Read, and reports whether it was. rxe takes an acknowledgement with the number
// of a Read's last response for that response, and completes the Read without it.
func (q *QP) repeatLastResponse() bool {
	if q.reads.n == 0 || q.reads.at(q.reads.n-1).end != q.expected {
		return false
	}
	r := q.reads.at(q.reads.n - 1)
	r.next, r.repeated = r.end-1, true
	q.emitResponses(r, r.end)
	return true
}

// respond sends responses until none are due or a long Read has had its burst.
func (q *QP) respond(now time.Duration) {
	q.paceAt = Never
	for q.unanswered > 0 {
		r := q.reads.at(q.reads.n - q.unanswered)
		end := r.end
		if r.length > promptRead {
			end = min(end, r.next+uint64(q.burst))
			q.burst = min(q.burst+1, promptRead/q.p.MTU)
		}
		if q.emitResponses(r, end); q.err != nil {
			return
		}
		if r.next < r.end {
			q.paceAt = now + paceInterval
			q.host.Schedule(q.paceAt)
			return
		}
		q.unanswered--
	}
}

// emitResponses reads the memory as it is now, under the rights that hold now.
func (q *QP) emitResponses(r *read, end uint64) {
	if r.next == r.end {
		return
	}
	var lease softmem.Lease
	if off := int(r.next-r.first) * q.p.MTU; r.length > 0 {
		var err error
		if lease, err = q.domain.Lease(r.key, r.addr+uint64(off), r.length-off, verbs.RemoteRead); err != nil {
			q.answer(r.next, ib.NAKAccess)
			// A stray copy of a finished Read is no reason to end the connection.
			// A peer that is waiting for this one ends it.
			if r.next = r.end; !r.repeated {
				q.Fail(fmt.Errorf("the peer's Read: %w", err))
			}
			return
		}
		defer lease.Release()
	}
	for data := lease.Buf; r.next < end; r.next++ {
		n := min(len(data), q.p.MTU)
		p := q.packet(opcode(verbs.OpRead, r.next == r.start, r.next+1 == r.end), r.next)
		p.Syndrome, p.MSN, p.Payload = q.p.Peer.credits, q.msn, data[:n]
		q.host.Emit(p)
		data = data[n:]
	}
}
