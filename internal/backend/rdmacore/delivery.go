//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import "github.com/rdmaconn/rdmaconn/internal/verbs"

// Delivery implements verbs.QP. It counts the requests that have completed, and the
// bytes that TCP has delivered if the device uses a socket that can be seen.
func (q *queuePair) Delivery() (d verbs.Delivery) {
	if !q.opened.Load() {
		return d
	}
	d.Pending = q.sends.retired.Load() < q.sends.posted.Load()
	var tcp socketState
	if socket := q.proofs.socket(); socket != nil {
		if state, ok := socket.state(); ok {
			tcp = state
			d.Pending = tcp.acked < tcp.written
		}
	}
	d.Pending = d.Pending || q.holding.Load()
	d.RoundTrip, d.MinRoundTrip = tcp.roundTrip, tcp.minRoundTrip
	q.mu.Lock()
	defer q.mu.Unlock()
	q.ackClock.Sample(&d, q.sends.retired.Load()+tcp.acked, tcp.silence)
	return d
}
