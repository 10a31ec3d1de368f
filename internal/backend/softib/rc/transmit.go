package rc

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// A sendPriority says what claim a queue pair has on the window of its Peer.
type sendPriority uint8

const (
	behindWaiters sendPriority = iota // queue pairs that already wait go first
	firstWaiter                       // it is at the head of Peer.waiters
	afterTimeout                      // it may send one packet whatever the windows say
)

// transmit sends one burst of request packets, and reports whether it sent any.
func (q *QP) transmit(now time.Duration, priority sendPriority) bool {
	q.share.windowFull = false
	q.batching.holding = false
	if q.next == q.postedEnd || q.state == stateRNRWait {
		return false
	}
	peer := q.params.Peer
	room := q.trimToBatches(now, q.sendRoom(priority))
	if room > 0 {
		leavesData := !q.batching.holding && uint64(room) < q.postedEnd-q.next
		q.share.signaledMore = peer.scheduled && q.state == stateSending && !q.params.FixedTimeout && leavesData
	}

	start := q.next
	windowEnd := start + uint64(room)
	burstEnd := min(windowEnd, q.postedEnd)
	for q.next < burstEnd {
		s := q.sends.At(q.cursor)
		if s.op != verbs.OpRead {
			q.emitData(s, burstEnd)
		} else if !q.emitReadRequest(s, windowEnd) {
			break
		}
		if q.next == s.end {
			q.cursor++
		}
	}

	sent := q.next > start
	if sent {
		peer.inFlight += int(q.next-start) * q.params.MTU
		q.stats.Retransmitted += int64(min(q.next, q.sentEnd) - start)
		if q.sampler.end == 0 && q.next > q.sentEnd {
			q.sampler.end = q.next
			q.sampler.startedAt = now
		}
		q.sentEnd = max(q.sentEnd, q.next)
	}
	switch {
	case sent && start == q.acked:
		q.setRetransmitTimer(q.retransmitDeadline(now))
	case q.retransmitAt == Never:
		// The queue pair waits for its turn, but not so long that it misses a dead peer.
		q.setRetransmitTimer(now + min(q.params.AckTimeout, q.params.ProgressTimeout/4))
	}
	return sent
}

// sendRoom returns how many packets the congestion window and the peer's window allow
// now, and makes q a waiter if the peer's window is what limits it. It returns 0
// rather than a small number, because packets are far cheaper in batches.
func (q *QP) sendRoom(priority sendPriority) int {
	inFlight := int(q.next - q.acked)
	if priority == afterTimeout || q.state != stateSending {
		return 1 - min(inFlight, 1) // Only one packet may be in flight.
	}
	peer := q.params.Peer
	mtu := q.params.MTU
	unsent := int(min(q.postedEnd-q.next, maxWindowBytes))
	batch := q.preferredBurst()

	cwndRoom := q.cwnd.size - inFlight
	if cwndRoom < min(batch, q.cwnd.size/2) {
		q.cwnd.limited = true
		return 0
	}

	window := peer.window
	if q.sends.At(q.cursor).op == verbs.OpRead {
		window = peer.granted // The data of a Read fills the local buffer, not the peer's.
	}
	window = max(window, mtu)
	peerRoom := (window - peer.inFlight) / mtu
	othersFirst := priority == behindWaiters && peer.waiters.Len() > 0
	if othersFirst || peerRoom < max(min(batch, cwndRoom, window/mtu/2), 1) {
		q.share.windowFull = true
		peer.addWaiter(q)
		return 0
	}
	if peer.waiters.Len() > 1 {
		peerRoom = min(peerRoom, max(Quantum/mtu, batch))
	}
	q.cwnd.limited = cwndRoom <= min(unsent, peerRoom)
	if peerRoom < min(unsent, cwndRoom) {
		peer.addWaiter(q)
	}
	return min(cwndRoom, peerRoom)
}

// opcodes gives, for each kind of request, the opcodes of the first, a middle, the
// last and the only packet that carries its data.
var opcodes = [...][4]ib.Opcode{
	verbs.OpSend:     {ib.SendFirst, ib.SendMiddle, ib.SendLast, ib.SendOnly},
	verbs.OpSendImm:  {ib.SendFirst, ib.SendMiddle, ib.SendLastImm, ib.SendOnlyImm},
	verbs.OpWrite:    {ib.WriteFirst, ib.WriteMiddle, ib.WriteLast, ib.WriteOnly},
	verbs.OpWriteImm: {ib.WriteFirst, ib.WriteMiddle, ib.WriteLastImm, ib.WriteOnlyImm},
	verbs.OpRead:     {ib.ReadResponseFirst, ib.ReadResponseMiddle, ib.ReadResponseLast, ib.ReadResponseOnly},
	verbs.OpFlush:    {ib.WriteFirst, ib.WriteMiddle, ib.WriteLast, ib.WriteOnly},
}

func opcode(op verbs.Op, first, last bool) ib.Opcode {
	switch {
	case first && last:
		return opcodes[op][3]
	case last:
		return opcodes[op][2]
	case first:
		return opcodes[op][0]
	}
	return opcodes[op][1]
}

// emitData sends the next packet of a Send or Write, in a burst that stops at burstEnd.
func (q *QP) emitData(s *sendRequest, burstEnd uint64) {
	var (
		p      *ib.Packet
		off, n int
	)
	if s.pieceSize > 0 {
		p, off, n = q.nextPiece(s)
	} else {
		off = int(q.next-s.first) * q.params.MTU
		n = min(s.length-off, q.params.MTU)
		p = q.newPacket(opcode(s.op, off == 0, q.next+1 == s.end), q.next)
		p.Addr = s.addr
		p.Length = uint32(s.length)
	}
	p.Key = s.key
	p.Imm = s.imm
	p.Solicited = q.share.signaledMore
	payload := s.bytesAt(off)
	if len(payload) < n {
		payload = q.gather(s, off, n)
	}
	p.Payload = payload[:n]
	q.next++

	// Ask for an ACK at the end of the burst and after each Quantum. Ask before a Read
	// too, because the Read may have to wait, which would end the burst early.
	p.AckRequest = q.next == burstEnd ||
		q.next&uint64(Quantum/q.params.MTU-1) == 0 ||
		(q.next == s.end && q.sends.At(q.cursor+1).op == verbs.OpRead)
	q.host.Emit(p)
}

// gather copies a payload that spans segments into one buffer.
func (q *QP) gather(s *sendRequest, off, n int) []byte {
	b := q.params.Peer.gatherBuf[:0]
	for len(b) < n {
		part := s.bytesAt(off + len(b))
		b = append(b, part[:min(len(part), n-len(b))]...)
	}
	q.params.Peer.gatherBuf = b
	return b
}

// emitReadRequest asks for as much of the Read s as fits before windowEnd. It returns
// false if the request must wait, for room or because too many Reads are in flight.
func (q *QP) emitReadRequest(s *sendRequest, windowEnd uint64) bool {
	var end uint64
	if q.next < q.sentEnd {
		// A retransmitted request must lie within the one that the peer remembers.
		i := 0
		for *q.readEnds.At(i) <= q.next {
			i++
		}
		end = *q.readEnds.At(i)
		if end > windowEnd && q.next > q.acked {
			return false
		}
	} else {
		if q.readEnds.Len() == q.params.InitiatorDepth {
			return false
		}
		end = min(windowEnd, s.end, q.next+uint64(maxUnpacedRead/q.params.MTU))
		*q.readEnds.Extend() = end
	}
	off := int(q.next-s.first) * q.params.MTU
	p := q.newPacket(ib.ReadRequest, q.next)
	p.AckRequest = true
	p.Addr = s.addr + uint64(off)
	p.Key = s.key
	p.Length = uint32(min(s.length-off, int(end-q.next)*q.params.MTU))
	q.next = end
	q.host.Emit(p)
	return true
}
