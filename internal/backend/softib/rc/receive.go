package rc

import (
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// A recv is a posted receive. Its segments are the next ones in buffers.
type recv struct {
	id       uint64
	segments int
}

// The responder is the half of a queue pair that serves the peer's requests.
type responder struct {
	recvs   ring[recv]
	buffers ring[[]byte]

	expected uint64
	msn      uint32

	// The message in progress.
	kind     ib.Trait // IsSend, IsWrite, or 0 between messages
	received int
	addr     uint64
	key      uint32
	length   int

	owed    debt
	unacked int         // bytes since the last acknowledgement
	nak     ib.Syndrome // why expected has been refused, or 0
	nakSent bool
	// more means that the last request was in sequence, and said that more is waiting.
	more, withheld bool
	lastSeen       uint64 // the last request that came after a gap

	reads      ring[read] // the latest, of which the last few are unanswered
	unanswered int
	burst      int // packets of a long Read to send at a time
	paceAt     time.Duration
}

// A debt says how soon an acknowledgement is due.
type debt uint8

const (
	owedNothing debt = iota
	owedSoon         // it can wait for a reply to travel with
	owedNow
)

// patientBytes is how much may arrive before an acknowledgement cannot wait.
const patientBytes = 16 << 10

// Posted returns the number of receives that are posted.
func (q *QP) Posted() int { return q.recvs.n }

// PostRecv is as in verbs.QP.
func (q *QP) PostRecv(wrs []verbs.RecvWR) error {
	for i := 0; i < len(wrs) && q.err == nil; i++ {
		*q.recvs.push() = recv{id: wrs[i].ID, segments: len(wrs[i].Segments)}
		for _, segment := range wrs[i].Segments {
			*q.buffers.push() = segment.Buf
		}
	}
	return q.err
}

// Expected returns the PSN of the first packet that has not been received.
func (q *QP) Expected() uint32 { return uint32(q.expected) & ib.Mask24 }

// Owes reports whether something is being put off. The owner then calls Release
// once nothing more to send is in sight, and within AckDelay.
func (q *QP) Owes() bool { return q.owed != owedNothing && !q.withheld || q.holding }

// Withhold keeps back the acknowledgement that is owed, if the peer has said that
// it will answer it with more data, and reports whether it does. The owner then
// calls Admit when it has room for a Quantum.
func (q *QP) Withhold() bool {
	q.withheld = q.more && q.owed != owedNothing && q.unanswered == 0
	return q.withheld
}

// Admit sends the acknowledgement that is withheld, and reports whether one was.
func (q *QP) Admit() bool {
	was := q.withheld && q.err == nil
	if q.more, q.withheld = false, false; was {
		q.Acknowledge()
	}
	return was
}

// Acknowledge sends the acknowledgement that is owed, if any.
func (q *QP) Acknowledge() {
	// It must not overtake the responses to a Read.
	if q.owed == owedNothing || q.unanswered > 0 || q.withheld {
		return
	}
	if q.nak != 0 && !q.nakSent {
		q.nakSent = true
		q.answer(q.expected, q.nak)
	} else if q.p.Peer.kin || !q.repeatLastResponse() {
		q.answer(q.expected-1, q.p.Peer.credits)
	}
	q.owed, q.unacked = owedNothing, 0
}

func (q *QP) answer(seq uint64, s ib.Syndrome) {
	p := q.packet(ib.Acknowledge, seq)
	p.Syndrome, p.MSN = s, q.msn
	q.host.Emit(p)
}

// refuse owes the peer a NAK for the expected packet.
func (q *QP) refuse(why ib.Syndrome) { q.nak, q.nakSent, q.owed = why, false, owedNow }

// abort tells the peer that its request has ended the connection.
func (q *QP) abort(seq uint64, why ib.Syndrome, err error) {
	q.answer(seq, why)
	q.Fail(err)
}

func (q *QP) invalid(format string, sizes ...any) {
	q.abort(q.expected, ib.NAKInvalidRequest, fmt.Errorf("%w: %s", verbs.ErrProtocol, fmt.Sprintf(format, sizes...)))
}

func (q *QP) request(now time.Duration, p *ib.Packet) {
	q.more, q.withheld = false, false
	switch seq := widen(p.PSN, q.expected); {
	case seq == q.expected:
		q.nak = 0
		q.execute(now, p)
	case seq > q.expected:
		q.stats.OutOfSequence++
		// A gap draws one NAK. Kin get another when their numbers start over
		// and the gap is still there.
		if q.nak == 0 || q.nak == ib.NAKSequence && q.p.Peer.kin && seq <= q.lastSeen {
			q.refuse(ib.NAKSequence)
		}
		q.lastSeen = seq
	case p.Opcode == ib.ReadRequest:
		q.stats.Duplicates++
		q.repeatRead(now, seq, p)
	default:
		q.stats.Duplicates++
		if q.owed = owedNow; q.nak == ib.NAKSequence && q.p.Peer.kin {
			q.nakSent = false
		}
		if p.AckRequest && p.Opcode == ib.WriteOnlyImm {
			q.Acknowledge() // by itself, in case it is a trial of the MTU
		}
	}
}

// execute carries out the request packet that is next in sequence.
func (q *QP) execute(now time.Duration, p *ib.Packet) {
	op, n := p.Opcode, len(p.Payload)
	switch {
	case !op.Is(ib.IsSend | ib.IsWrite | ib.IsRead):
		q.invalid("the peer asked for operation %#x, which is not supported", uint8(op))
		return
	case op.Is(ib.First) != (q.kind == 0) || q.kind != 0 && !op.Is(q.kind):
		q.invalid("the peer sent opcode %#x out of order", uint8(op))
		return
	case n > q.p.MTU || n < q.p.MTU && !op.Is(ib.Last):
		q.invalid("the peer sent a packet of %d bytes where the MTU is %d", n, q.p.MTU)
		return
	case op == ib.ReadRequest:
		q.newRead(now, p)
		return
	}

	consumes := op.Is(ib.IsSend | ib.HasImm)
	if consumes && q.recvs.n == 0 {
		q.stats.NotReady++
		q.refuse(ib.RNRNAK | ib.Syndrome(q.p.RNRCode))
		return
	}
	if op.Is(ib.IsSend) {
		q.placeSend(p)
	} else {
		q.placeWrite(p)
	}
	if q.err != nil {
		return
	}
	q.expected++
	q.more = p.Solicited && q.p.Peer.kin
	q.received += n
	q.unacked += n
	q.largest = max(q.largest, n)

	// Only a message that the application sees is likely to draw a reply.
	q.owed = max(q.owed, owedSoon)
	if p.AckRequest && (!consumes || !op.Is(ib.Last) || q.unacked >= patientBytes) {
		q.owed = owedNow
	}
	if op.Is(ib.Last) {
		if consumes {
			q.completeRecv(p)
		}
		q.kind, q.received = 0, 0
		q.msn++
	}
}

func (q *QP) placeSend(p *ib.Packet) {
	q.kind = ib.IsSend
	segments, size := q.recvs.at(0).segments, 0
	for i := range segments {
		size += len(*q.buffers.at(i))
	}
	if size = min(size, MaxMessage); q.received+len(p.Payload) > size {
		q.invalid("the peer sent a message too long for a receive of %d bytes", size)
		return
	}
	for i, off, data := 0, q.received, p.Payload; len(data) > 0; i++ {
		b := *q.buffers.at(i)
		if off < len(b) {
			data = data[copy(b[off:], data):]
		}
		off = max(off-len(b), 0)
	}
	if p.Opcode.Is(ib.HasInvalidate) {
		if err := q.domain.Invalidate(p.Imm); err != nil {
			q.abort(q.expected, ib.NAKAccess, fmt.Errorf("the peer's Send with invalidate: %w", err))
		}
	}
}

func (q *QP) placeWrite(p *ib.Packet) {
	if p.Opcode.Is(ib.First) {
		q.kind, q.addr, q.key, q.length = ib.IsWrite, p.Addr, p.Key, int(p.Length)
	}
	left := q.length - q.received
	if n := len(p.Payload); n > left || p.Opcode.Is(ib.Last) != (n == left) {
		q.invalid("the peer's Write does not have the %d bytes that it declared", q.length)
		return
	}
	if left == 0 {
		return
	}
	// Each packet is checked for all that remains, so a Write that would overrun
	// changes nothing, and one whose region is revoked changes nothing more.
	lease, err := q.domain.Lease(q.key, q.addr+uint64(q.received), left, verbs.RemoteWrite)
	if err != nil {
		q.abort(q.expected, ib.NAKAccess, fmt.Errorf("the peer's Write: %w", err))
		return
	}
	copy(lease.Buf, p.Payload)
	lease.Release()
}

func (q *QP) completeRecv(p *ib.Packet) {
	r := q.recvs.at(0)
	c := verbs.Completion{ID: r.id, Op: verbs.OpRecv, Len: uint32(q.received), Imm: p.Imm}
	switch {
	case p.Opcode.Is(ib.IsWrite):
		c.Op = verbs.OpRecvWriteImm
	case p.Opcode.Is(ib.HasImm):
		c.Op = verbs.OpRecvImm
	case p.Opcode.Is(ib.HasInvalidate):
		c.Op = verbs.OpRecvInvalidate
	}
	*q.done.push() = c
	for range r.segments {
		*q.buffers.at(0) = nil
		q.buffers.pop()
	}
	q.recvs.pop()
}
