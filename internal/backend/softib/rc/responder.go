package rc

import (
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/base/ring"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// The responder is the half of a queue pair that carries out the peer's requests.
type responder struct {
	recvs  softmem.BufferQueue
	recv   softmem.ActiveBuffer // the receive that the incoming message has taken
	source verbs.BufferSource   // nil if receives are posted with their buffers

	expected     uint64 // the sequence number of the next request packet
	lastAfterGap uint64 // the last request packet that came after a gap
	lastRequest  uint64 // the last request packet, wherever it was in the sequence
	msn          uint32 // the message sequence number, which counts finished requests

	lastArrival time.Duration // when a request packet last arrived in sequence

	message incomingMessage
	ack     ackState

	// reads holds the peer's latest Reads, in case it asks for them again. The newest
	// unansweredReads of them still have responses to send.
	reads           ring.Queue[peerRead]
	unansweredReads int
	readBurst       int           // how many responses to a long Read are sent at a time
	nextBurstAt     time.Duration // when the next of those bursts is due
}

// An incomingMessage is the Send or Write whose packets are arriving.
type incomingMessage struct {
	kind     ib.Trait // IsSend, IsWrite, or 0 between messages
	received int

	// These come from the first packet of a Write.
	addr   uint64
	key    uint32
	length int
}

// RecvQueueLen returns the number of posted receives that no message has taken.
func (q *QP) RecvQueueLen() int { return q.recvs.Len() }

// PostRecv is as in verbs.QP.
func (q *QP) PostRecv(wrs []verbs.RecvWR) error {
	if q.err != nil {
		return q.err
	}
	for i := range wrs {
		q.recvs.Push(wrs[i].ID, wrs[i].Segments)
	}
	return nil
}

// ExpectedPSN returns the PSN of the first packet that has not been received.
func (q *QP) ExpectedPSN() uint32 { return uint32(q.expected) & ib.Mask24 }

// failWithNAK ends the connection because of the expected packet, and tells the peer.
func (q *QP) failWithNAK(syndrome ib.Syndrome, err error) {
	q.emitAck(q.expected, syndrome)
	q.Fail(err)
}

// failInvalidRequest is failWithNAK for a packet that breaks the protocol.
func (q *QP) failInvalidRequest(format string, args ...any) {
	q.failWithNAK(ib.NAKInvalidRequest, fmt.Errorf("%w: %s", verbs.ErrProtocol, fmt.Sprintf(format, args...)))
}

// handleRequest handles a packet of a Send or Write, or a Read request.
func (q *QP) handleRequest(now time.Duration, p *ib.Packet) {
	q.ack.peerHasMore = false
	q.ack.withheld = false
	seq := expandPSN(p.PSN, q.expected)
	// A peer that gets no answers repeats its oldest packet. Other stacks repeat them all.
	if len(p.Payload) > 0 && seq != q.lastRequest && (seq >= q.expected || q.params.Peer.isOurStack()) {
		q.params.Path.lastData = now
	}
	q.lastRequest = seq
	switch {
	case seq == q.expected:
		q.ack.nak = 0
		q.lastArrival = now
		q.execute(now, p)
	case seq > q.expected:
		q.stats.OutOfSequence++
		// A gap draws one NAK. Another rdmaconn peer gets a second if its PSNs go
		// backwards, which means that its retransmission has the gap too.
		if q.ack.nak == 0 || (q.mayRepeatNAK() && seq <= q.lastAfterGap) {
			q.queueNAK(ib.NAKSequence)
			q.ack.gapAnsweredAt = now
		} else if q.mayRepeatNAK() && now-q.ack.gapAnsweredAt >= gapAckInterval {
			q.ack.due = ackNow
			q.ack.gapAnsweredAt = now
		}
		q.lastAfterGap = seq
	case p.Opcode == ib.ReadRequest:
		q.stats.Duplicates++
		q.handleDuplicateRead(now, seq, p)
	default:
		q.stats.Duplicates++
		q.ack.due = ackNow
		if q.mayRepeatNAK() {
			q.ack.nakSent = false
		}
		if p.AckRequest && p.Opcode == ib.WriteOnlyImm {
			q.SendAck() // The first release's MTU probe needs an ACK of its own.
		}
	}
}

// mayRepeatNAK reports whether there is a gap, and the peer accepts a second NAK for it.
func (q *QP) mayRepeatNAK() bool { return q.ack.nak == ib.NAKSequence && q.params.Peer.isOurStack() }

// execute carries out the request packet that is next in sequence.
func (q *QP) execute(now time.Duration, p *ib.Packet) {
	op := p.Opcode
	n := len(p.Payload)
	inMessage := q.message.kind != 0
	switch {
	case !op.Is(ib.IsSend | ib.IsWrite | ib.IsRead):
		q.failInvalidRequest("the peer asked for operation %#x, which is not supported", uint8(op))
		return
	case op.Is(ib.First) == inMessage, inMessage && !op.Is(q.message.kind):
		q.failInvalidRequest("the peer sent opcode %#x out of order", uint8(op))
		return
	case n > q.params.MTU, n < q.params.MTU && !op.Is(ib.Last):
		q.failInvalidRequest("the peer sent a packet of %d bytes where the MTU is %d", n, q.params.MTU)
		return
	case op == ib.ReadRequest:
		q.handleNewRead(now, p)
		return
	}

	needsRecv := op.Is(ib.IsSend | ib.HasImm)
	if needsRecv && !q.recv.InUse && !q.recvs.PopInto(&q.recv) {
		q.stats.NotReady++
		q.queueNAK(ib.RNRNAK | ib.Syndrome(q.params.RNRCode))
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
	q.message.received += n
	q.largestPayload = max(q.largestPayload, n)
	q.ack.peerHasMore = p.Solicited && q.params.Peer.isOurStack()
	q.ack.unackedBytes += n

	// Only a message that the application sees is likely to draw a reply, so only its
	// ACK is worth delaying when the peer has asked for one.
	completesRecv := needsRecv && op.Is(ib.Last)
	q.ack.due = max(q.ack.due, ackDelayed)
	if p.AckRequest && (!completesRecv || q.ack.unackedBytes >= maxDelayedAckBytes) {
		q.ack.due = ackNow
	}
	if completesRecv {
		q.completeRecv(p)
	}
	if op.Is(ib.Last) {
		q.message.kind = 0
		q.message.received = 0
		q.msn++
	}
}

// placeSend copies a packet of a Send into its receive.
func (q *QP) placeSend(p *ib.Packet) {
	q.message.kind = ib.IsSend
	q.borrowBuffer(p)
	if size := min(q.recv.Size, MaxMessage); q.message.received+len(p.Payload) > size {
		q.failInvalidRequest("the peer sent a message too long for a receive of %d bytes", size)
		return
	}
	q.recv.Fill(p.Payload)
	if p.Opcode.Is(ib.HasInvalidate) {
		if err := q.domain.Invalidate(p.Imm); err != nil {
			q.failWithNAK(ib.NAKAccess, fmt.Errorf("the peer's Send with invalidate: %w", err))
		}
	}
}

// placeWrite copies a packet of a Write into the registered memory that it names.
func (q *QP) placeWrite(p *ib.Packet) {
	m := &q.message
	if p.Opcode.Is(ib.First) {
		m.kind = ib.IsWrite
		m.addr = p.Addr
		m.key = p.Key
		m.length = int(p.Length)
	}
	left := m.length - m.received
	if n := len(p.Payload); n > left || p.Opcode.Is(ib.Last) != (n == left) {
		q.failInvalidRequest("the peer's Write does not have the %d bytes that it declared", m.length)
		return
	}
	if left == 0 {
		return
	}
	// Each packet checks access to all that remains of the Write. So a Write that would
	// overrun its region changes nothing, and one whose region is revoked stops at once.
	lease, err := q.domain.Lease(m.key, m.addr+uint64(m.received), left, verbs.RemoteWrite)
	if err != nil {
		q.failWithNAK(ib.NAKAccess, fmt.Errorf("the peer's Write: %w", err))
		return
	}
	copy(lease.Buf, p.Payload)
	lease.Release()
}

// completeRecv completes the receive of the message that p ends.
func (q *QP) completeRecv(p *ib.Packet) {
	c := verbs.Completion{ID: q.recv.ID, Op: verbs.OpRecv, Len: uint32(q.message.received), Imm: p.Imm}
	switch {
	case p.Opcode.Is(ib.IsWrite):
		c.Op = verbs.OpRecvWriteImm
	case p.Opcode.Is(ib.HasImm):
		c.Op = verbs.OpRecvImm
	case p.Opcode.Is(ib.HasInvalidate):
		c.Op = verbs.OpRecvInvalidate
	}
	*q.completions.Extend() = c
	q.recv.Finish()
}
