package rc

import (
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/qos"
)

const (
	rnrForEver = 7
	maxBackoff = 16
	// commonMTU fits every Ethernet, so that its loss is not put down to size.
	commonMTU = 1024
)

// response handles an acknowledgement, or data that a Read asked for.
func (q *QP) response(now time.Duration, p *ib.Packet) {
	seq := widen(p.PSN, q.acked)
	isACK := p.Opcode == ib.Acknowledge && p.Syndrome.Kind() == ib.ACK
	switch {
	case isACK && seq+1 == q.acked && q.trying > 0 && q.strays == 0:
		q.largest = max(q.largest, q.trying)
	case seq < q.acked:
		q.stats.Duplicates++
		if isACK && seq+1 == q.acked {
			q.strays = max(q.strays-1, 0)
		}
		// Both copies have been answered, so the first answer was a round trip.
		// Without this, one that has outgrown the timeout would never be timed.
		if isACK && q.doubted != 0 && seq+1 == q.doubted {
			q.rtt.sample(q.doubtedTrip)
			q.doubted = 0
		}
	case seq >= q.high:
		// A NAK names the packet after the last one that arrived.
		if seq == q.high && p.Opcode == ib.Acknowledge && p.Syndrome == ib.NAKSequence {
			q.advance(now, seq)
		} else {
			q.stats.OutOfSequence++
		}
	case isACK:
		q.p.Peer.credit(p.Syndrome)
		if !q.advance(now, seq+1) {
			q.gap(now, seq)
		}
	case p.Opcode == ib.Acknowledge:
		q.refused(now, seq, p.Syndrome)
	case q.advance(now, seq):
		q.readData(now, p)
	default:
		q.gap(now, seq)
	}
}

// Delivered takes word from outside the transport that the peer has received
// everything before psn.
func (q *QP) Delivered(now time.Duration, psn uint32) {
	if seq := widen(psn, q.acked); q.Busy() && seq <= q.high {
		q.advance(now, seq)
	}
}

// advance takes everything before seq as delivered. It stops, and returns
// false, at a Read whose data has not all come.
func (q *QP) advance(now time.Duration, seq uint64) bool {
	to := q.acked
	for i := 0; to < seq && q.sends.at(i).op != verbs.OpRead; i++ {
		to = min(seq, q.sends.at(i).end)
	}
	if to > q.acked {
		q.progress(now, to)
	}
	return to >= seq
}

// progress completes what ends by seq, which is beyond acked.
func (q *QP) progress(now time.Duration, seq uint64) {
	if q.mode == timedOut {
		q.doubted, q.doubtedTrip = seq, now-q.since
	}
	switch {
	case q.mode != timedOut:
	case seq > q.next:
		// More arrived than was sent again, so the peer was only slow.
		q.seek(q.high)
	case seq < q.high:
		q.window.restart()
		q.recovery = q.high
	}
	if seq > q.next {
		q.seek(seq)
	}
	if q.timed != 0 && seq >= q.timed {
		q.rtt.sample(now - q.timedAt)
		q.timed, q.backoff = 0, 0
	} else if q.rtt.mean != 0 {
		q.backoff = min(q.backoff, 1)
	}
	if seq > q.recovery || q.window.size < q.window.threshold {
		q.window.grow(int(seq - q.acked))
	}
	q.p.Peer.inFlight -= int(seq-q.acked) * q.p.MTU
	q.largest = max(q.largest, q.sends.at(0).widest(q.p.MTU))
	q.acked, q.confirmed, q.since = seq, now, now
	q.mode, q.rnrTries, q.trying = flowing, 0, 0
	q.strays, q.repeats = q.repeats, 0

	for q.chunks.n > 0 && *q.chunks.at(0) <= seq {
		q.chunks.pop()
	}
	for q.sends.n > 0 && q.sends.at(0).end <= seq {
		s := q.sends.at(0)
		if s.signaled {
			*q.done.push() = verbs.Completion{ID: s.id, Op: s.op}
		}
		s.release()
		q.sends.pop()
		q.cursor--
	}
	if q.retryAt = Never; q.next > seq {
		q.arm(now + q.retryAfter())
	}
}

// seek makes seq the next packet to send.
func (q *QP) seek(seq uint64) {
	q.p.Peer.inFlight += int(int64(seq-q.next)) * q.p.MTU
	if seq < q.next {
		q.cursor, q.timed = 0, 0 // an answer could be to either copy
	}
	for q.cursor < q.sends.n && q.sends.at(q.cursor).end <= seq {
		q.cursor++
	}
	q.next = seq
}

// readData places the response that is next in sequence.
func (q *QP) readData(now time.Duration, p *ib.Packet) {
	s := q.sends.at(0)
	off := int(q.acked-s.first) * q.p.MTU
	if want := min(s.length-off, q.p.MTU); s.op != verbs.OpRead || len(p.Payload) != want {
		q.Fail(fmt.Errorf("%w: a Read response of %d bytes answers no request", verbs.ErrProtocol, len(p.Payload)))
		return
	}
	for data := p.Payload; len(data) > 0; {
		n := copy(s.from(off), data)
		data, off = data[n:], off+n
	}
	if p.Opcode.Is(ib.HasAETH) {
		q.p.Peer.credit(p.Syndrome)
	}
	q.progress(now, q.acked+1)
}

// gap handles an answer that shows responses to a Read to be missing. All that
// follow it show the same, until the numbers start over.
func (q *QP) gap(now time.Duration, seq uint64) {
	q.stats.OutOfSequence++
	if q.rewoundTo != q.acked || seq < q.lastEarly {
		q.rewind(now)
	}
	q.lastEarly = seq
}

// rewind goes back to the first packet that is known to be lost.
func (q *QP) rewind(now time.Duration) {
	if q.mode == paused || q.rewoundTo == q.acked && now-q.rewoundAt <= q.rtt.mean/2 {
		return // this is old news
	}
	if q.acked >= q.recovery || q.rewoundTo == q.acked {
		q.window.shrink()
		q.recovery = q.high
	}
	q.rewoundTo, q.rewoundAt, q.mode = q.acked, now, flowing
	q.seek(q.acked)
}

// refused handles a NAK.
func (q *QP) refused(now time.Duration, seq uint64, why ib.Syndrome) {
	inSequence := q.advance(now, seq)
	switch {
	case why == ib.NAKSequence, why.Kind() == ib.RNRNAK && !inSequence:
		q.rewind(now)
	case why.Kind() == ib.RNRNAK:
		q.pause(now, qos.RNRDelay(why.Detail()))
	case why == ib.NAKAccess:
		q.Fail(fmt.Errorf("%w: by the peer, for a wrong key, range or right", verbs.ErrAccess))
	case why == ib.NAKInvalidRequest:
		q.Fail(fmt.Errorf("%w: the peer refused a request as invalid: "+
			"too long for its receive, beyond its read depth, or not allowed", verbs.ErrProtocol))
	case why == ib.NAKOperation:
		q.Fail(fmt.Errorf("%w: the peer could not carry out a request", verbs.ErrProtocol))
	}
}

// pause waits for the peer to post a receive.
func (q *QP) pause(now, delay time.Duration) {
	if q.mode == paused {
		return
	}
	q.confirmed, q.since = now, now
	if q.p.RNRRetries == rnrForEver {
		// Asking early costs nothing, and a dead peer must not hide in the wait.
		delay = min(delay, q.p.Patience/3)
	} else {
		if q.rnrTries++; q.rnrTries > q.p.RNRRetries {
			q.Fail(fmt.Errorf("%w: the peer had no receive posted in %d tries", verbs.ErrProtocol, q.rnrTries))
			return
		}
		q.since += delay
	}
	q.seek(q.acked)
	q.mode, q.backoff = paused, 0
	q.arm(now + delay)
}

// timeout sends the oldest packet again. Whatever was lost, be it the end of a
// burst, an ACK or a NAK, the answer to that packet says where to go on.
func (q *QP) timeout(now time.Duration) {
	switch {
	case q.mode == paused:
		q.mode = resuming
	case q.next > q.acked:
		q.stats.Timeouts++
		q.repeats++
		q.mode, q.backoff = timedOut, min(q.backoff+1, maxBackoff)
		q.seek(q.acked)
	}
	q.transmit(now, outOfTurn)
}

// lost returns the error of a queue pair whose patience has run out.
func (q *QP) lost(now time.Duration) error {
	err := fmt.Errorf("%w: no acknowledgement for %v", verbs.ErrPeerLost, (now - q.since).Round(time.Millisecond))
	if size := q.sends.at(0).widest(q.p.MTU); size > max(q.largest, commonMTU) {
		return fmt.Errorf("%w; no packet of %d bytes has crossed yet, so the path may be too narrow for the MTU of %d",
			err, size, q.p.MTU)
	}
	return err
}
