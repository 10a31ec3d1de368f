package stream

import (
	"cmp"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A roundTrip is the time that a message and its answer take, from which the stream
// sets its timers and cuts its window.
type roundTrip struct {
	qp verbs.QP
	// handshake is how long the handshake took. It stands in for a measurement that
	// the back end does not have.
	handshake time.Duration

	smoothed, least time.Duration
	updatedAt       time.Time
	// limited means that the back end has a verbs.Delivery.ReceiveLimit.
	limited bool
}

// HandshakeTime returns how long the handshake took, which is at least one round trip.
func (c *Conn) HandshakeTime() time.Duration { return c.roundTrip.handshake }

// current returns the round trip, including the time in queues.
func (r *roundTrip) current() time.Duration {
	r.update()
	return r.smoothed
}

// distant reports whether the peer is so far away that waiting for it costs more
// than extra messages and copies do.
func (r *roundTrip) distant() bool {
	r.update()
	return r.least >= distantRoundTrip
}

// receiveLimit returns the largest window that the back end can take from the peer at once.
func (r *roundTrip) receiveLimit() int {
	r.update()
	if !r.limited {
		return MaxWindow
	}
	// It falls as soon as other connections begin to receive, so it is not remembered.
	return cmp.Or(r.qp.Delivery().ReceiveLimit, MaxWindow)
}

// update asks the back end, but not often, because that may cost a system call.
func (r *roundTrip) update() {
	now := time.Now()
	if now.Sub(r.updatedAt) < roundTripLifetime {
		return
	}
	r.updatedAt = now
	d := r.qp.Delivery()
	r.smoothed = min(cmp.Or(d.RoundTrip, r.handshake), maxRoundTrip)
	r.least = cmp.Or(d.MinRoundTrip, r.smoothed)
	r.limited = d.ReceiveLimit > 0
}
