package softiwarp

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Delivery implements verbs.QP. It counts the bytes that have been delivered, and
// the segments of Read Responses.
func (q *qp) Delivery() (d verbs.Delivery) {
	if !q.isOpen.Load() {
		return d
	}
	t := &q.tx
	t.mu.Lock()
	defer t.mu.Unlock()
	var info tcpInfo
	if t.state != sendClosed {
		q.updateAcked()
		info, _ = q.sock.tcpInfo() // on an error, its figures are zero for unknown
	}
	d.RoundTrip, d.MinRoundTrip = info.roundTrip, info.minRoundTrip
	if info.segmentsIn > 0 {
		d.SinceArrival = max(info.sinceData, 1)
	}
	delivered := t.acked
	if q.expectsHeartbeats() {
		// TCP knows only of the way to the proxy.
		delivered = q.peer.received
		d.RoundTrip = max(d.RoundTrip, q.peer.roundTrip)
		d.MinRoundTrip = max(d.MinRoundTrip, q.peer.roundTrip)
	}
	d.Pending = delivered < t.postedEnd || q.nextRequest() != nil
	if w := &q.watchdog; info.inFlight || w.keepaliveOverdue(info.silence) {
		now := time.Now()
		d.Starved = info.resending || info.pacing || w.watch.Starved(now, now.Add(-info.silence))
	}
	t.ackClock.Sample(&d, min(delivered, t.postedEnd)+q.responseSegments.Load(), info.silence)
	return d
}

// updateAcked asks TCP how much it has delivered. On a system that does not count
// unacknowledged bytes, all that is written counts as delivered. The caller holds tx.mu.
func (q *qp) updateAcked() {
	t := &q.tx
	// The background writer may have written more than it has counted. That only
	// makes acked too low.
	unacked, _ := q.sock.unacked()
	t.acked = max(t.acked, t.written-min(uint64(unacked), t.written))
}
