package softib

import (
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/rc"
)

// Sharing the receive buffer.
//
// The peers that are sending in bulk get equal parts of it. When those would be
// too small to fill a batch, they take turns: each may send one quantum, and the
// acknowledgement that lets it send the next waits until there is room for that.
const (
	censusPeriod = 25 * time.Millisecond
	// turnLife is how long room is kept for a sender that does not use it.
	turnLife = 2 * time.Millisecond
)

// A census counts the peers that are sending in bulk.
type census struct {
	period          int64
	senders, before int
}

func (p *port) count(sender *peer) {
	if period := int64(p.now / censusPeriod); period != p.period {
		if p.before = 0; period == p.period+1 {
			p.before = p.senders
		}
		p.period, p.senders = period, 0
	}
	if sender.counted != p.period+1 {
		sender.counted = p.period + 1
		p.senders++
	}
}

// grant gives a peer its share.
func (p *port) grant(r *peer) {
	share := p.info.Capacity / max(p.senders, p.before, 1)
	least := min(rc.Quantum, p.info.Capacity)
	r.Grant(max(share, least), share < least && least == rc.Quantum)
}

// A rota holds the queue pairs that wait for a turn, and those that have one,
// oldest first.
type rota struct {
	port             *port
	alarm            alarm
	waiting, sending []turn
}

type turn struct {
	qp    *qp
	until time.Duration
}

// heard notes that a packet has come for q, whose turn is thereby used.
func (r *rota) heard(q *qp) {
	if q.inTurn {
		q.inTurn = false
		r.sending = slices.DeleteFunc(r.sending, func(t turn) bool { return t.qp == q })
	}
}

// settle has q wait, if its peer has more to send, and fills the room that there is.
func (r *rota) settle(q *qp) {
	if q.rc.WithholdAck() && !q.inLine {
		q.inLine = true
		r.waiting = append(r.waiting, turn{q, r.port.now + rc.MaxAckWithhold})
	}
	r.admit()
}

func (r *rota) ring() { r.admit() }

func (r *rota) admit() {
	p := r.port
	for len(r.sending) > 0 && r.sending[0].until <= p.now {
		r.heard(r.sending[0].qp)
	}
	for len(r.waiting) > 0 {
		next := r.waiting[0]
		if len(r.sending) >= max(p.info.Capacity/rc.Quantum, 1) && next.until > p.now {
			p.schedule(&r.alarm, min(next.until, r.sending[0].until))
			return
		}
		r.waiting[0], r.waiting = turn{}, r.waiting[1:]
		q := next.qp
		if q.inLine = false; q.rc.ReleaseAck() {
			q.inTurn = true
			r.sending = append(r.sending, turn{q, p.now + turnLife})
		}
	}
}
