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
// do not retransmit again.
type lossRecovery struct {
	rewoundTo    uint64        // where the last rewind went back to
	rewoundAt    time.Duration // when the last rewind happened
	lastAfterGap uint64        // the last response that came after a gap

	timeoutCause lossCause // of the last timeout, should it prove to be a loss
	// The packets before checkedEnd have timed out, but may only be waiting in a queue.
	checkedEnd uint64
	// keepBackoff means that the timeout seems too short for the path, so its backoff
	// lasts until a round trip has been measured or a loss is reported.
	keepBackoff bool
}

// handleResponse handles an ACK, a NAK, or data that a Read asked for.
func (q *QP) handleResponse(now time.Duration, p *ib.Packet) {
	seq := expandPSN(p.PSN, q.acked)
	isAck := p.Opcode == ib.Acknowledge && p.Syndrome.Kind() == ib.ACK
	if seq <= q.sentEnd {
		q.params.Path.onAnswer(now)
	}
	switch {
	case seq < q.acked:
		q.handleDuplicateResponse(now, seq, isAck)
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
		q.handleNAK(now, seq, p)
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
func (q *QP) handleDuplicateResponse(now time.Duration, seq uint64, isAck bool) {
	repeatsLastAck := isAck && seq+1 == q.acked
	if repeatsLastAck && q.mtuProbe.size > 0 && q.mtuProbe.staleAcks == 0 {
		q.largestPayload = max(q.largestPayload, q.mtuProbe.size)
		q.mtuProbe.onAnswer()
		return
	}
	q.stats.Duplicates++
	if repeatsLastAck {
		q.mtuProbe.staleAcks = max(q.mtuProbe.staleAcks-1, 0)
		q.onDuplicateAck(now)
	}
	// If both copies of a retransmitted packet have been answered, the first ACK was
	// for the first copy. Without this sample, a round trip that has grown longer than
	// the timeout would never be measured.
	if isAck && q.sampler.ambiguousEnd != 0 && seq+1 == q.sampler.ambiguousEnd {
		q.params.Path.rtt.addSample(q.sampler.ambiguousRTT)
		q.sampler.ambiguousEnd = 0
	}
}

// onDuplicateAck restarts the retransmission timer. Packets that were sent needlessly are
// still arriving, and those that count are behind them.
func (q *QP) onDuplicateAck(now time.Duration) {
	if q.params.FixedTimeout || q.next == q.acked {
		return
	}
	q.recovery.keepBackoff = q.backoff > 0
	if q.state == stateSending {
		q.setRetransmitTimer(max(q.retransmitAt, q.retransmitDeadline(now)))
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
	path := q.params.Path
	if q.sampler.end != 0 && seq >= q.sampler.end {
		q.finishSample(now)
		q.backoff = 0
		q.recovery.keepBackoff = false
	} else if path.rtt.mean != 0 && !q.recovery.keepBackoff {
		q.backoff = min(q.backoff, 1)
	}
	if q.sentInThisEpoch(seq - 1) {
		mtu := q.params.MTU
		path.cwnd.onAck(int(seq-q.acked)*mtu, path.growthPerRoundTrip(now, mtu))
	}
	q.largestPayload = max(q.largestPayload, q.sends.At(0).maxPayload(q.params.MTU))
	q.mtuProbe.onProgress()

	q.acked = seq
	q.lastAck = now
	q.lastAnswer = now
	q.waitingSince = now
	q.sampler.timerStartedAt = now
	q.state = stateSending
	q.rnrRetries = 0
	q.updateInFlight()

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
	q.sampler.ambiguousRTT = now - q.sampler.timerStartedAt
	switch {
	case seq > q.next:
		// More arrived than was retransmitted, so the peer was only slow.
		q.seek(q.sentEnd)
	case seq < q.sentEnd:
		q.shrinkWindow(now, q.recovery.timeoutCause)
		if q.sentEnd-seq > maxInitialPackets && seq > q.recovery.checkedEnd {
			q.checkForLoss()
		}
	}
}

// checkForLoss sends only the newest packet again, which draws a NAK if the others were
// lost. They may instead be queued at a link that has become slow, and sending them all
// again would then double the time that they take.
func (q *QP) checkForLoss() {
	next := q.next
	q.seek(q.sentEnd - 1)
	s := q.sends.At(q.cursor)
	if s.op == verbs.OpRead {
		q.seek(next)
		return
	}
	q.emitData(s, q.sentEnd)
	q.stats.Retransmitted++
	q.seek(q.sentEnd)
	q.recovery.checkedEnd = q.sentEnd
	q.recovery.keepBackoff = true
	// The next ACK may take as long as all the timeouts before this one together.
	q.backoff = min(q.backoff+1, maxBackoff)
}

// seek makes seq the next packet to send.
func (q *QP) seek(seq uint64) {
	if seq < q.next {
		q.cursor = 0
		q.sampler.end = 0 // An ACK could now answer either copy (Karn's algorithm).
	}
	for q.cursor < q.sends.Len() && q.sends.At(q.cursor).end <= seq {
		q.cursor++
	}
	q.next = seq
	q.updateInFlight()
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
		cause := lostInNetwork
		if q.host.Overflowed() {
			cause = lostInBuffer
		}
		q.rewind(now, cause)
	}
	q.recovery.lastAfterGap = seq
}

// rewind goes back to the first packet that is known to be lost, so that the next
// transmit sends everything from there again.
func (q *QP) rewind(now time.Duration, cause lossCause) {
	if q.state == stateRNRWait {
		return
	}
	samePacket := q.recovery.rewoundTo == q.acked
	if samePacket && now-q.recovery.rewoundAt <= q.params.Path.rtt.recent()/2 {
		return // The peer reported this before the retransmission could reach it.
	}
	q.shrinkWindow(now, cause)
	q.recovery.checkedEnd = 0
	q.recovery.keepBackoff = false
	q.recovery.rewoundTo = q.acked
	q.recovery.rewoundAt = now
	q.state = stateSending
	q.seek(q.acked)
}

// handleNAK handles a NAK of packet seq, which also acknowledges all before it.
func (q *QP) handleNAK(now time.Duration, seq uint64, p *ib.Packet) {
	syndrome := p.Syndrome
	inSequence := q.ackUpTo(now, seq)
	switch {
	case syndrome == ib.NAKSequence && p.Solicited && q.params.Peer.signals >= Version2:
		q.rewind(now, lostInBuffer)
	case syndrome == ib.NAKSequence, syndrome.Kind() == ib.RNRNAK && !inSequence:
		q.rewind(now, lostInNetwork)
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
	q.state = stateRNRWait
	q.seek(q.acked)
	q.backoff = 0
	q.setRetransmitTimer(now + delay)
}
