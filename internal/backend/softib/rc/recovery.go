package rc

import (
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/qos"
)

// This file is the requester's handling of ACKs, NAKs and Read responses.

// rnrRetriesUnlimited is the value of Timers.RNRRetries that sets no limit.
const rnrRetriesUnlimited = 7

// A lossRecovery remembers the latest loss, so that further reports of the same loss
// neither retransmit nor shrink the congestion window again.
type lossRecovery struct {
	end          uint64        // losses before it have already shrunk the window
	rewoundTo    uint64        // where the last rewind went back to
	rewoundAt    time.Duration // when the last rewind happened
	lastAfterGap uint64        // the last response that came after a gap
}

// handleResponse handles an ACK, a NAK, or data that a Read asked for.
func (q *QP) handleResponse(now time.Duration, p *ib.Packet) {
	seq := expandPSN(p.PSN, q.acked)
	isAck := p.Opcode == ib.Acknowledge && p.Syndrome.Kind() == ib.ACK
	switch {
	case seq < q.acked:
		q.handleDuplicateResponse(seq, isAck)
	case seq >= q.sentEnd:
		// A sequence NAK names the packet after the last one that arrived.
		if seq == q.sentEnd && p.Opcode == ib.Acknowledge && p.Syndrome == ib.NAKSequence {
			q.ackUpTo(now, seq)
		} else {
			q.stats.OutOfSequence++
		}
	case isAck:
		q.params.Peer.updateWindow(p.Syndrome)
		if !q.ackUpTo(now, seq+1) {
			q.handleReadGap(now, seq)
		}
	case p.Opcode == ib.Acknowledge:
		q.handleNAK(now, seq, p.Syndrome)
	default:
		// A Read response acknowledges all the requests before it.
		if q.ackUpTo(now, seq) {
			q.handleReadData(now, p)
		} else {
			q.handleReadGap(now, seq)
		}
	}
}

// handleDuplicateResponse handles a response to a packet that was already acknowledged.
func (q *QP) handleDuplicateResponse(seq uint64, isAck bool) {
	repeatsLastAck := isAck && seq+1 == q.acked
	if repeatsLastAck && q.mtuProbe.size > 0 && q.mtuProbe.staleAcks == 0 {
		q.largestPayload = max(q.largestPayload, q.mtuProbe.size)
		return
	}
	q.stats.Duplicates++
	if repeatsLastAck {
		q.mtuProbe.staleAcks = max(q.mtuProbe.staleAcks-1, 0)
	}
	// If both copies of a retransmitted packet have been answered, the first ACK was
	// for the first copy. Without this sample, a round trip that has grown longer than
	// the timeout would never be measured.
	if isAck && q.sampler.ambiguousEnd != 0 && seq+1 == q.sampler.ambiguousEnd {
		q.rtt.addSample(q.sampler.ambiguousRTT)
		q.sampler.ambiguousEnd = 0
	}
}

// MarkDelivered acknowledges everything before psn, when the owner has learned by
// other means that the peer received it.
func (q *QP) MarkDelivered(now time.Duration, psn uint32) {
	if seq := expandPSN(psn, q.acked); q.Busy() && seq <= q.sentEnd {
		q.ackUpTo(now, seq)
	}
}

// ackUpTo acknowledges everything before seq. Only its data can complete a Read, so
// ackUpTo stops and returns false at a Read whose data has not all arrived.
func (q *QP) ackUpTo(now time.Duration, seq uint64) bool {
	reached := q.acked
	for i := 0; reached < seq && q.sends.At(i).op != verbs.OpRead; i++ {
		reached = min(seq, q.sends.At(i).end)
	}
	if reached > q.acked {
		q.advanceAcked(now, reached)
	}
	return reached >= seq
}

// advanceAcked moves acked forward to seq. It updates the round-trip estimate, the
// windows and the timer, and completes the requests that end by seq.
func (q *QP) advanceAcked(now time.Duration, seq uint64) {
	if q.state == stateTimedOut {
		q.recoverFromTimeout(now, seq)
	}
	if seq > q.next {
		q.seek(seq)
	}
	if q.sampler.end != 0 && seq >= q.sampler.end {
		q.rtt.addSample(now - q.sampler.startedAt)
		q.sampler.end = 0
		q.backoff = 0
	} else if q.rtt.mean != 0 {
		q.backoff = min(q.backoff, 1)
	}
	packets := int(seq - q.acked)
	if seq > q.recovery.end || q.cwnd.inSlowStart() {
		q.cwnd.onAck(packets)
	}
	q.params.Peer.inFlight -= packets * q.params.MTU
	q.largestPayload = max(q.largestPayload, q.sends.At(0).maxPayload(q.params.MTU))
	q.mtuProbe.onProgress()

	q.acked = seq
	q.lastAck = now
	q.lastAnswer = now
	q.waitingSince = now
	q.state = stateSending
	q.rnrRetries = 0

	for q.readEnds.Len() > 0 && *q.readEnds.At(0) <= seq {
		q.readEnds.Discard()
	}
	for q.sends.Len() > 0 && q.sends.At(0).end <= seq {
		s := q.sends.At(0)
		if s.signaled {
			*q.completions.Extend() = verbs.Completion{ID: s.id, Op: s.op}
		}
		s.release()
		q.sends.Discard()
		q.cursor--
	}

	q.retransmitAt = Never
	if q.next > seq {
		q.setRetransmitTimer(now + q.retransmitTimeout())
	}
}

// recoverFromTimeout handles the first progress after a timeout, which shows whether
// data was lost. Everything before seq has just been acknowledged.
func (q *QP) recoverFromTimeout(now time.Duration, seq uint64) {
	q.sampler.ambiguousEnd = seq
	q.sampler.ambiguousRTT = now - q.waitingSince
	switch {
	case seq > q.next:
		// More arrived than was retransmitted, so the peer was only slow.
		q.seek(q.sentEnd)
	case seq < q.sentEnd:
		q.cwnd.onTimeout()
		q.recovery.end = q.sentEnd
	}
}

// seek makes seq the next packet to send.
func (q *QP) seek(seq uint64) {
	q.params.Peer.inFlight += int(int64(seq-q.next)) * q.params.MTU
	if seq < q.next {
		q.cursor = 0
		q.sampler.end = 0 // An ACK could now answer either copy (Karn's algorithm).
	}
	for q.cursor < q.sends.Len() && q.sends.At(q.cursor).end <= seq {
		q.cursor++
	}
	q.next = seq
}

// handleReadData copies the Read response that is next in sequence to its place.
func (q *QP) handleReadData(now time.Duration, p *ib.Packet) {
	s := q.sends.At(0)
	off := int(q.acked-s.first) * q.params.MTU
	if s.op != verbs.OpRead || len(p.Payload) != min(s.length-off, q.params.MTU) {
		q.Fail(fmt.Errorf("%w: a Read response of %d bytes answers no request", verbs.ErrProtocol, len(p.Payload)))
		return
	}
	for data := p.Payload; len(data) > 0; {
		n := copy(s.bytesAt(off), data)
		data = data[n:]
		off += n
	}
	if p.Opcode.Is(ib.HasAETH) {
		q.params.Peer.updateWindow(p.Syndrome)
	}
	q.advanceAcked(now, q.acked+1)
}

// handleReadGap handles a response which shows that earlier Read responses were lost.
// All the responses behind it show the same gap, so it rewinds again only when their
// PSNs go backwards, which means that the retransmission has the gap too.
func (q *QP) handleReadGap(now time.Duration, seq uint64) {
	q.stats.OutOfSequence++
	if q.recovery.rewoundTo != q.acked || seq < q.recovery.lastAfterGap {
		q.rewind(now)
	}
	q.recovery.lastAfterGap = seq
}

// rewind goes back to the first packet that is known to be lost, so that the next
// transmit sends everything from there again.
func (q *QP) rewind(now time.Duration) {
	if q.state == stateRNRWait {
		return
	}
	samePacket := q.recovery.rewoundTo == q.acked
	if samePacket && now-q.recovery.rewoundAt <= q.rtt.mean/2 {
		return // The peer reported this before the retransmission could reach it.
	}
	if samePacket || q.acked >= q.recovery.end {
		q.cwnd.onLoss()
		q.recovery.end = q.sentEnd
	}
	q.recovery.rewoundTo = q.acked
	q.recovery.rewoundAt = now
	q.state = stateSending
	q.seek(q.acked)
}

// handleNAK handles a NAK of packet seq, which also acknowledges all before it.
func (q *QP) handleNAK(now time.Duration, seq uint64, syndrome ib.Syndrome) {
	inSequence := q.ackUpTo(now, seq)
	switch {
	case syndrome == ib.NAKSequence, syndrome.Kind() == ib.RNRNAK && !inSequence:
		q.rewind(now)
	case syndrome.Kind() == ib.RNRNAK:
		q.handleRNR(now, qos.RNRDelay(syndrome.Detail()))
	case syndrome == ib.NAKAccess:
		q.Fail(fmt.Errorf("%w: by the peer, for a wrong key, range or right", verbs.ErrAccess))
	case syndrome == ib.NAKInvalidRequest:
		q.Fail(fmt.Errorf("%w: the peer refused a request as invalid: "+
			"too long for its receive, beyond its read depth, or not allowed", verbs.ErrProtocol))
	case syndrome == ib.NAKOperation:
		q.Fail(fmt.Errorf("%w: the peer could not carry out a request", verbs.ErrProtocol))
	}
}

// handleRNR stops sending for delay, to give the peer time to post a receive.
func (q *QP) handleRNR(now, delay time.Duration) {
	if q.state == stateRNRWait {
		return
	}
	q.lastAnswer = now
	q.waitingSince = now
	if q.params.RNRRetries == rnrRetriesUnlimited {
		// Retrying early uses up no retries, and a long wait would hide a dead peer.
		delay = min(delay, q.params.ProgressTimeout/3)
	} else {
		q.rnrRetries++
		if q.rnrRetries > q.params.RNRRetries {
			q.Fail(fmt.Errorf("%w: the peer had no receive posted in %d tries", verbs.ErrProtocol, q.rnrRetries))
			return
		}
		q.waitingSince += delay
	}
	q.seek(q.acked)
	q.state = stateRNRWait
	q.backoff = 0
	q.setRetransmitTimer(now + delay)
}
