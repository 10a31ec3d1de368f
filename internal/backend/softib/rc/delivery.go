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
		RoundTrip:    q.rtt.mean,
		MinRoundTrip: q.rtt.least,
		Acked:        q.acked,
		SinceAck:     now - q.lastAck,
		Pending:      q.Busy(),
		SinceArrival: max(now-q.lastArrival, 1),
	}
}
