package softib

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/rc"
	"github.com/rdmaconn/rdmaconn/internal/base/agenda"
)

// A clock serves all of a port's deadlines with one timer. Deadlines are only
// ever brought forward: one that has moved back rings early, and is set again.
// So the busy path seldom touches either the heap or the timer.
type clock struct {
	alarms agenda.Agenda[ringer]
	timer  Timer
	armed  time.Duration
	// Nothing rings before caughtUp.
	caughtUp time.Duration
}

// A timer that rings later than stall shows that this process has not been
// running. Its reader then gets catchUp to find the answers that came meanwhile,
// before their absence is held against any peer.
const (
	stall   = 2 * time.Millisecond
	catchUp = time.Millisecond
)

// An alarm is an entry in a clock.
type alarm = agenda.Entry[ringer]

type ringer interface{ ring() }

// schedule has a ring no later than at.
func (c *clock) schedule(a *alarm, at time.Duration) { c.alarms.Hasten(a, at) }

func (c *clock) cancel(a *alarm) { c.alarms.Cancel(a) }

func (p *port) setTimer() {
	at := min(p.handoverAt, p.ackAt)
	if p.alarms.Len() > 0 {
		at = min(at, p.alarms.Next())
	}
	if t := p.cm.Deadline(); !t.IsZero() {
		at = min(at, t.Sub(p.origin))
	}
	if at = max(at, p.caughtUp); at >= p.armed || p.err != nil {
		return
	}
	if link, ok := p.link.(TimerPort); ok && p.timer == nil {
		p.timer = link.NewTimer(p.tick)
	}
	if p.armed = at; p.timer == nil {
		p.timer = time.AfterFunc(at-p.now, p.tick)
	} else {
		p.timer.Reset(at - p.now)
	}
}

func (p *port) tick() {
	p.lock()
	defer p.unlock()
	if p.now >= p.handoverAt {
		p.glance() // the answers that alarms wait for may be there
		p.handoverAt = rc.Never
		if p.reader == nil {
			p.wake(&p.pumper)
		}
	}
	if p.now-p.armed > stall && p.armed != p.caughtUp {
		p.caughtUp = p.now + catchUp
	}
	if p.armed = rc.Never; p.err != nil || p.now < p.caughtUp {
		return
	}
	if p.now >= p.ackAt {
		p.acknowledge()
	}
	p.cm.Advance(p.time())
	for a := p.alarms.Due(p.now); a != nil; a = p.alarms.Due(p.now) {
		a.Owner.ring()
	}
}
