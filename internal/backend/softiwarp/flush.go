package softiwarp

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// An OpFlush completes when the peer has everything that was posted before it.
// That is shown by the response to a Read if possible, and otherwise by TCP's ack.

// An ackPoller checks repeatedly whether TCP has delivered a flush, because the
// system gives no notice of that.
type ackPoller struct {
	timer *time.Timer
	pace  verbs.AckPacer
	armed bool
	// uncounted means that the system does not count unacknowledged bytes.
	uncounted bool
}

// checkAckCount finds out whether TCP's ack can prove a flush, and reports in Info if
// not. Windows has no such count, and gVisor may refuse the call. The caller holds tx.mu.
func (q *qp) checkAckCount() {
	if _, err := q.sock.unacked(); err == nil {
		return
	}
	q.acks.uncounted = true
	q.info.DetectionTime = 0
	q.info.Unapplied = append(q.info.Unapplied, "Proof of delivery is not in force unless the peer serves a Read for it: "+
		"this system does not show TCP's acknowledgements.")
}

// ProveWith implements verbs.Prover.
func (q *qp) ProveWith(sink verbs.Segment, addr uint64, key uint32) {
	q.tx.mu.Lock()
	defer q.tx.mu.Unlock()
	if q.negotiated.maybeSIW {
		q.tx.proofRead = &verbs.SendWR{Segments: []verbs.Segment{sink}, RemoteAddr: addr, RemoteKey: key}
	}
}

// Proves implements verbs.Prover.
func (q *qp) Proves() bool {
	q.tx.mu.Lock()
	defer q.tx.mu.Unlock()
	return !q.acks.uncounted || q.flushesByRead()
}

// flushesByRead reports whether the peer is sure to serve the Read of a flush. If
// not, a flush waits for TCP's ack, which the peer may delay. The caller holds tx.mu.
func (q *qp) flushesByRead() bool {
	n := &q.negotiated
	return n.ord > 0 && !n.ordAssumed && (!n.maybeSIW || q.tx.proofRead != nil)
}

// pollAcked reports whether the peer's TCP has acknowledged the first n bytes. If
// it has not, a timer will check again. On a system that does not count
// unacknowledged bytes, all that is written counts as acknowledged. The caller
// holds tx.mu.
func (q *qp) pollAcked(n uint64) bool {
	t := &q.tx
	p := &q.acks
	if t.acked < n {
		q.updateAcked()
	}
	if t.acked >= n {
		p.pace = verbs.AckPacer{}
		return true
	}
	if p.armed {
		return false
	}
	p.armed = true
	delay := p.pace.Next()
	if p.timer != nil {
		p.timer.Reset(delay)
		return false
	}
	p.timer = q.afterFunc(delay, func() {
		p.armed = false
		q.completeFinished()
	})
	return false
}
