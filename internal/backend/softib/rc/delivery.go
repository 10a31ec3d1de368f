package rc

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Delivery returns the round trip and the peer's progress, which it counts in packets.
func (q *QP) Delivery(now time.Duration) verbs.Delivery {
	if !q.Started() {
		return verbs.Delivery{}
	}
	return verbs.Delivery{
		RoundTrip:    q.params.Path.rtt.mean,
		MinRoundTrip: q.params.Path.rtt.min,
		Acked:        q.acked,
		SinceAck:     now - q.lastAck,
		Pending:      q.Busy(),
		Starved:      q.starved(now),
		SinceArrival: max(now-q.lastArrival, 1),
	}
}

// starved reports whether the network holds posted work back. A peer that has no receive
// posted does not count, since no timer ends that wait.
func (q *QP) starved(now time.Duration) bool {
	if !q.Busy() || q.state == stateRNRWait || q.state == stateRNRRetry {
		return false
	}
	return q.state == stateTimedOut || q.share.waiting || now-q.waitingSince > q.retransmitTimeout()
}
