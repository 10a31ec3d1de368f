package cm

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/agenda"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/qos"
)

// maxRetries is the most that the four bits of the field in a REQ can hold.
const maxRetries = 15

// A timer calls its Owner when it is due.
type timer = agenda.Entry[func(now time.Time)]

// A timerQueue holds the timers that are running.
type timerQueue struct {
	agenda.Agenda[func(now time.Time)]
	epoch time.Time // the agenda's durations count from here
}

func (q *timerQueue) set(t *timer, when time.Time) {
	if q.Len() == 0 {
		q.epoch = when
	}
	q.Set(t, when.Sub(q.epoch))
}

// popDue removes and returns a timer that is due, or returns nil.
func (q *timerQueue) popDue(now time.Time) *timer { return q.Due(now.Sub(q.epoch)) }

// An exchange is a message that is retransmitted until it is answered.
type exchange struct {
	timer
	message     []byte // nil if nothing awaits an answer
	interval    time.Duration
	retriesLeft int
	startedAt   time.Time
	// mraDeadline is how long an MRA has asked this side to wait, or zero. Retransmission
	// continues meanwhile, because nothing else recovers from a lost REJ.
	mraDeadline time.Time
}

// withDefaults fills in the zero fields of t, and turns a negative Retries, which
// means none, into 0.
func withDefaults(t qos.CMTimers) qos.CMTimers {
	t = qos.Timers{CM: t}.Derive(qos.DefaultFailureTimeout).CM
	t.Retries = min(max(t.Retries, 0), maxRetries)
	return t
}

// startExchange sends message, and sets the timer of x to retransmit it.
func (m *Manager) startExchange(now time.Time, x *exchange, to Route, message []byte, t qos.CMTimers) {
	x.message = message
	x.interval = t.ResponseTimeout
	x.retriesLeft = t.Retries
	x.startedAt = now
	x.mraDeadline = time.Time{}
	m.timers.set(&x.timer, now.Add(x.interval))
	m.sendEncoded(to, message)
}

// retransmit sends the message of x again, or returns why it is time to give up.
func (m *Manager) retransmit(now time.Time, x *exchange, to Route) error {
	if x.retriesLeft <= 0 && !now.Before(x.mraDeadline) {
		waited := now.Sub(x.startedAt).Round(time.Millisecond)
		if !x.mraDeadline.IsZero() {
			return fmt.Errorf("%w: its connection manager asked for time, and had not answered after %v",
				verbs.ErrUnreachable, waited)
		}
		return fmt.Errorf("%w: its connection manager did not answer in %v", verbs.ErrUnreachable, waited)
	}
	x.retriesLeft--
	m.stats.Retransmitted++
	m.timers.set(&x.timer, now.Add(x.interval))
	m.sendEncoded(to, x.message)
	return nil
}

func (m *Manager) stopExchange(x *exchange) {
	m.timers.Cancel(&x.timer)
	x.message = nil
}

// Undeliverable reports that the network has returned a datagram which was sent by the
// route to, as ICMP does. The datagram is not retransmitted again. If it was a REQ or a
// SIDR request, its handler is called with cause. b may be truncated, but it is ignored
// unless it includes the four bytes after the header.
func (m *Manager) Undeliverable(now time.Time, to Route, b []byte, cause error) {
	// These bytes hold the transaction ID and the local ID, which are hard to forge.
	const prefixLen = mad.HeaderSize + 4
	if len(b) < prefixLen {
		return
	}
	matches := func(x *exchange, route Route) bool {
		return x.message != nil && bytes.Equal(x.message[:prefixLen], b[:prefixLen]) && m.sameSource(to, route)
	}
	id := binary.BigEndian.Uint32(b[mad.HeaderSize:])
	if c := m.conns[id]; c != nil && matches(&c.pending, c.Route) {
		if c.state == repSent {
			cause = fmt.Errorf("%w: it vanished during the handshake", verbs.ErrPeerLost)
		}
		c.enterTimeWait(now, cause)
	} else if l := m.lookups[id]; l != nil && matches(&l.pending, l.route) {
		l.Cancel()
		l.done(Answer{}, cause)
	}
}
