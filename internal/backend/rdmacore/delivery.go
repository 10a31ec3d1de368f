//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A deliveryState is what one call of Delivery leaves for the next. queuePair.mu guards it.
type deliveryState struct {
	clock verbs.AckClock
	// tcpAcked is TCP's count of acknowledged bytes. It stands still while delivered equals
	// the count of posted requests, since TCP then carries only probes and answers.
	tcpAcked, delivered uint64
}

// Delivery implements verbs.QP. It counts the requests that have completed, and the
// bytes that TCP has delivered if the device uses a socket that can be seen.
func (q *queuePair) Delivery() (d verbs.Delivery) {
	if !q.opened.Load() {
		return d
	}
	retired, posted := q.sends.retired.Load(), q.sends.posted.Load()
	var tcp socketState
	hasTCP := false
	if socket := q.proofs.socket(); socket != nil {
		tcp, hasTCP = socket.state()
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	s := &q.delivery
	d.Pending = retired < posted
	if hasTCP {
		d.RoundTrip, d.MinRoundTrip = tcp.roundTrip, tcp.minRoundTrip
		d.SinceArrival = max(tcp.sinceData, 1)
	}
	if hasTCP && s.delivered != posted {
		s.tcpAcked = max(s.tcpAcked, tcp.acked)
		d.Pending = tcp.acked < tcp.written
		if !d.Pending && retired == posted {
			s.delivered = posted
		}
	}
	d.Pending = d.Pending || q.holding.Load()
	d.Starved = q.watchdog.starved(time.Now())
	s.clock.Sample(&d, retired+s.tcpAcked, tcp.silence)
	return d
}
