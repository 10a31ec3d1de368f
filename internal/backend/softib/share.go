package softib

import (
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/rc"
	"github.com/rdmaconn/rdmaconn/internal/base/ring"
)

// This file divides a port's receive buffer among the peers that send to it.
//
// The peers that are sending in bulk get equal shares. If a share would be too small to
// fill a batch, they take turns instead. Each may then send one rc.Quantum, and the ACK
// that lets it send the next is withheld until the buffer has room for that.

const (
	// senderCountPeriod is the period over which bulk senders are counted.
	senderCountPeriod = 25 * time.Millisecond
	// turnTimeout is how long room is reserved for a sender that does not use it.
	turnTimeout = 2 * time.Millisecond
	// overflowMemory is how long other connections may take to see the gaps of one overflow.
	overflowMemory = 10 * time.Millisecond
)

// A senderCount counts the peers that are sending in bulk. Its methods need port.mu.
type senderCount struct {
	period            int64 // the number of the present period
	current, previous int   // the senders in that period, and in the one before
}

// add counts sender, unless it has been counted in the present period.
func (c *senderCount) add(now time.Duration, sender *peer) {
	if period := int64(now / senderCountPeriod); period != c.period {
		c.previous = 0
		if period == c.period+1 {
			c.previous = c.current
		}
		c.period = period
		c.current = 0
	}
	if sender.countedIn != c.period+1 {
		sender.countedIn = c.period + 1
		c.current++
	}
}

// grantShareLocked sets the receive window that is advertised to a peer.
func (p *port) grantShareLocked(r *peer) {
	share := p.info.Capacity / max(p.senders.current, p.senders.previous, 1)
	minShare := min(rc.Quantum, p.info.Capacity)
	takeTurns := share < minShare && minShare == rc.Quantum
	r.Grant(max(share, minShare), takeTurns)
}

// An overflowState is what was last seen of a port's count of overflows.
type overflowState struct {
	count uint32
	until time.Duration // gaps are put down to an overflow before this time
}

// overflowedLocked reports whether the receive buffer has dropped packets since this was
// last asked, or within overflowMemory. It costs a system call, so it is only for gaps.
// If enlarge is set, an overflow makes the buffer larger.
func (p *port) overflowedLocked(enlarge bool) bool {
	link, ok := p.link.(OverflowPort)
	if !ok {
		return false
	}
	if count := link.Overflows(); count != p.overflow.count {
		p.overflow = overflowState{count, p.now + overflowMemory}
	}
	overflowed := p.now < p.overflow.until
	if overflowed && enlarge {
		link.Enlarge()
	}
	return overflowed
}

// A sendScheduler decides whose peer may send next, when peers take turns. Its methods
// need port.mu.
type sendScheduler struct {
	port  *port
	alarm alarm
	// Both are in order of age, oldest first.
	waiting ring.Queue[turn]
	granted []turn
}

// A turn is a queue pair's entry in a sendScheduler.
type turn struct {
	qp *qp
	// deadline is when a waiting turn is granted even without room, or when a granted
	// turn expires.
	deadline time.Duration
}

// A turnState says where a queue pair is in the sendScheduler.
type turnState uint8

const (
	turnNone    turnState = iota
	turnWaiting           // its ACK is withheld
	turnGranted           // its ACK has been sent, and room is reserved for the peer's data
)

// endTurn frees the room that is reserved for q, if there is any. It is called when a
// packet arrives for q, and when the turn expires.
func (s *sendScheduler) endTurn(q *qp) {
	if q.turn == turnGranted {
		q.turn = turnNone
		s.granted = slices.DeleteFunc(s.granted, func(t turn) bool { return t.qp == q })
	}
}

// update makes q wait for a turn if its peer has more to send, and grants the turns for
// which there is room.
func (s *sendScheduler) update(q *qp) {
	withheld := q.rc.WithholdAck()
	if withheld && q.turn != turnWaiting {
		q.turn = turnWaiting
		s.waiting.Push(turn{q, s.port.now + rc.MaxAckWithhold})
	}
	s.grantTurns()
}

func (s *sendScheduler) onAlarmLocked() { s.grantTurns() }

// grantTurns releases the withheld ACKs for which there is room, and those that may not
// be withheld any longer.
func (s *sendScheduler) grantTurns() {
	p := s.port
	for len(s.granted) > 0 && s.granted[0].deadline <= p.now {
		s.endTurn(s.granted[0].qp)
	}
	for s.waiting.Len() > 0 {
		deadline := s.waiting.At(0).deadline
		full := len(s.granted) >= max(p.info.Capacity/rc.Quantum, 1)
		if full && deadline > p.now {
			p.clock.schedule(&s.alarm, min(deadline, s.granted[0].deadline))
			return
		}
		q := s.waiting.Pop().qp
		q.turn = turnNone
		if q.rc.ReleaseAck() {
			q.turn = turnGranted
			s.granted = append(s.granted, turn{q, p.now + turnTimeout})
		}
	}
}
