package rc

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

// A sendPriority says what claim a queue pair has on the windows that it shares.
type sendPriority uint8

const (
	behindWaiters sendPriority = iota // queue pairs that already wait go first
	firstWaiter                       // it is at the head of Path.waiters
	afterTimeout                      // it may send one packet whatever the windows say
)

// transmit sends one burst of request packets, and reports whether it sent any.
func (q *QP) transmit(now time.Duration, priority sendPriority) bool {
	q.share.limit = noLimit
	q.batching.holding = false
	if q.next == q.postedEnd || q.state == stateRNRWait {
		return false
	}
	peer := q.params.Peer
	room := q.trimToBatches(now, q.sendRoom(now, priority))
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
		q.recordBurst(now, start, priority)
	}
	switch {
	case sent && start == q.acked:
		q.setRetransmitTimer(q.retransmitDeadline(now))
	case q.retransmitAt == Never:
		q.setRetransmitTimer(now + q.turnTimeout())
	}
	return sent
}

// recordBurst accounts for the packets from start onwards, which have just been sent.
func (q *QP) recordBurst(now time.Duration, start uint64, priority sendPriority) {
	path := q.params.Path
	resent := int64(min(q.next, q.sentEnd) - start)
	q.stats.Retransmitted += resent
	path.cwnd.resent += resent
	path.cwnd.sent += int64(q.next - start)
	if q.sampler.end == 0 && q.next > q.sentEnd {
		q.sampler.end = q.next
		q.sampler.startedAt = now
		q.sampler.pathIdle = path.inFlight == 0
	}
	q.sentEnd = max(q.sentEnd, q.next)
	if q.state != stateSending {
		return
	}
	if start == q.acked {
		q.sampler.timerStartedAt = now
	}
	if q.sentIn.epoch != path.cwnd.epoch || start < q.sentIn.first {
		q.sentIn = epochMark{path.cwnd.epoch, start}
	}
	q.updateInFlight()
	path.cwnd.peak = max(path.cwnd.peak, path.inFlight)
	// Thousands of queue pairs may send out of turn, and the debt would outlast the outage.
	if q.isPaced() && priority != afterTimeout {
		path.pacer.tokens -= float64(int(q.next-start) * q.params.MTU)
	}
}

// sendRoom returns how many packets the windows and the pacer allow now, and makes q a
// waiter if that is not all that it has to send. It returns 0 rather than a small number,
// because packets are far cheaper in batches.
func (q *QP) sendRoom(now time.Duration, priority sendPriority) int {
	if priority == afterTimeout || q.state != stateSending {
		return 1 - int(min(q.next-q.acked, 1)) // Only one packet may be in flight.
	}
	path := q.params.Path
	room := 0
	if priority == firstWaiter || path.waiters.Len()+q.params.Peer.waiters.Len() == 0 {
		room, q.share.limit = q.sharedRoom(now)
	}
	if uint64(room) < q.postedEnd-q.next {
		path.addWaiter(q)
	}
	return room
}

// sharedRoom returns how many packets the queue pair may send in its turn, or else why
// it may send none.
func (q *QP) sharedRoom(now time.Duration) (int, sendLimit) {
	peer := q.params.Peer
	path := q.params.Path
	mtu := q.params.MTU
	buffer := peer.window
	isRead := q.sends.At(q.cursor).op == verbs.OpRead
	if isRead {
		buffer = peer.granted // The data of a Read fills the local buffer, not the peer's.
	}
	buffer = max(buffer, mtu)
	batch := q.preferredBurst()
	paced := q.isPaced()
	if paced {
		burst := path.fillPacer(now, buffer, mtu)
		if !isRead {
			batch = min(batch, burst)
		}
	}

	cwnd := path.congestionLimit(mtu)
	room := (cwnd - path.inFlight) / mtu
	if room < min(batch, cwnd/mtu/2) {
		return 0, pathLimit
	}
	window := buffer
	if paced && (isRead || peer.signals != Version1) {
		window = path.bufferLimit(buffer)
	}
	peerRoom := (window - peer.inFlight) / mtu
	if peerRoom < max(min(batch, room, window/mtu/2), 1) {
		return 0, peerLimit
	}
	room = min(room, peerRoom)
	if path.waiters.Len() > 1 || peer.waiters.Len() > 1 {
		room = min(room, max(Quantum/mtu, batch))
	}
	if !paced {
		return room, noLimit
	}

	needed := min(batch, room)
	allowed := int(path.pacer.tokens) / mtu
	if isRead {
		// Only so many Reads may be in flight, so short ones would not fill the path. The
		// pacer makes up for a long one afterwards.
		needed = 1
		allowed = max(allowed, min(maxUnpacedRead, buffer/2)/mtu)
	}
	if wait := path.pacer.wait(needed * mtu); wait > 0 {
		q.share.pacedUntil = now + wait
		q.host.Schedule(q.share.pacedUntil)
		return 0, pathLimit
	}
	return min(room, allowed), noLimit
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
