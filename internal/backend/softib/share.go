package softib

import (
	"cmp"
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
//
// Only a peer that runs this package can be told so. Any other sends all that it may at
// once. Its share bounds the Reads that it is asked for, and is divided among its
// connections, whose owners should invite no more.

const (
	// senderCountPeriod is the period over which bulk senders are counted.
	senderCountPeriod = 25 * time.Millisecond
	// connectionCountPeriod is that for the connections of a peer that cannot be told its
	// share. It is long, because one that pauses keeps the invitation that it has.
	connectionCountPeriod = time.Second
	// turnTimeout is how long room is reserved for a sender that does not use it.
	turnTimeout = 2 * time.Millisecond
	// overflowMemory is how long other connections may take to see the gaps of one overflow.
	overflowMemory = 10 * time.Millisecond
)

// A senderCount counts the peers, or the connections, that are sending in bulk. Its
// methods need port.mu.
type senderCount struct {
	period            int64 // the number of the present period
	current, previous int   // the senders in that period, and in the one before
}

// A senderMark is 1 more than the last period in which a sender was counted, so that
// zero means never.
type senderMark int64

// add counts a sender, unless it has been counted in the given period.
func (c *senderCount) add(period int64, sender *senderMark) {
	if period != c.period {
		c.previous = 0
		if period == c.period+1 {
			c.previous = c.current
		}
		c.period = period
		c.current = 0
	}
	if mark := senderMark(period + 1); *sender != mark {
		*sender = mark
		c.current++
	}
}

// divide returns one sender's share of n.
func (c *senderCount) divide(n int) int { return n / max(c.current, c.previous, 1) }

// grantShareLocked sets the part of the receive buffer that the peer of q may fill.
func (q *qp) grantShareLocked() {
	p := q.port
	if !q.peerIsOurStackLocked() {
		q.peer.Grant(q.uncoalescedShareLocked(), false)
		return
	}
	share := p.senders.divide(p.info.Capacity)
	minShare := min(rc.Quantum, p.info.Capacity)
	takeTurns := share < minShare && minShare == rc.Quantum
	q.peer.Grant(max(share, minShare), takeTurns)
}

// uncoalescedShareLocked returns the share of a peer that does not run this package.
func (q *qp) uncoalescedShareLocked() int {
	p := q.port
	capacity := cmp.Or(p.info.UncoalescedCapacity, p.info.Capacity)
	return p.senders.divide(capacity / max(MinPacketCharge/q.mtu, 1))
}

// receiveLimitLocked returns verbs.Delivery.ReceiveLimit.
func (q *qp) receiveLimitLocked() int {
	if q.peer == nil || q.peerIsOurStackLocked() {
		return 0
	}
	return max(q.peer.senders.divide(q.uncoalescedShareLocked()), q.mtu)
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
