package softib

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/rc"
	"github.com/rdmaconn/rdmaconn/internal/base/agenda"
)

// A clock serves all of a port's deadlines with one timer. Its methods need port.mu.
//
// An alarm is only ever moved earlier. If the deadline behind it has moved later, the
// alarm fires early and its owner sets it again. So the hot path seldom touches either
// the heap or the timer.
type clock struct {
	sendDelayedAt time.Duration // when the delayed ACKs are due, or rc.Never
	crowdedUntil  time.Duration // no ACK is postponed before this
	alarms        agenda.Agenda[alarmOwner]
	timer         Timer
	firesAt       time.Duration // what the timer is set to, or rc.Never
	graceUntil    time.Duration // no alarm fires before this
}

// A timer that fires more than stallThreshold late shows that this process has not been
// running. The reader then gets stallGrace to handle the ACKs that arrived meanwhile,
// so that no peer is blamed for the silence.
const (
	stallThreshold = 2 * time.Millisecond
	stallGrace     = time.Millisecond
	// A stall of longStall or more is also taken off the time that peers have been silent.
	// That visits every queue pair.
	longStall = 10 * time.Millisecond
)

// An alarm is a deadline in a clock.
type alarm = agenda.Entry[alarmOwner]

// An alarmOwner is called when its alarm is due.
type alarmOwner interface{ onAlarmLocked() }

// schedule makes a fire no later than at.
func (c *clock) schedule(a *alarm, at time.Duration) { c.alarms.SetIfEarlier(a, at) }

func (c *clock) cancel(a *alarm) { c.alarms.Cancel(a) }

// setTimerLocked makes the timer fire no later than the port's earliest deadline.
func (p *port) setTimerLocked() {
	c := &p.clock
	at := min(p.readers.handoverAt, c.sendDelayedAt)
	if c.alarms.Len() > 0 {
		at = min(at, c.alarms.Next())
	}
	if t := p.cm.Deadline(); !t.IsZero() {
		at = min(at, t.Sub(p.epoch))
	}
	at = max(at, c.graceUntil)
	if at >= c.firesAt || p.err != nil {
		return
	}
	if link, ok := p.link.(TimerPort); ok && c.timer == nil {
		c.timer = link.NewTimer(p.onTimer)
	}
	c.firesAt = at
	if c.timer == nil {
		c.timer = time.AfterFunc(at-p.now, p.onTimer)
	} else {
		c.timer.Reset(at - p.now)
	}
}

// onTimer handles the deadlines that are due.
func (p *port) onTimer() {
	p.lock()
	defer p.unlock()
	if p.now >= p.readers.handoverAt {
		// The ACKs that the alarms wait for may have arrived unread. This releases
		// p.mu for a moment.
		p.pollLocked()
		p.readers.handoverAt = rc.Never
		if p.readers.current == nil {
			p.wakeLocked(&p.readers.background)
		}
	}

	c := &p.clock
	if late := p.now - c.firesAt; late >= longStall {
		p.excuseSilenceLocked(late)
	}
	// The end of a grace period starts no new one, even if it comes late too.
	if p.now-c.firesAt > stallThreshold && c.firesAt != c.graceUntil {
		c.graceUntil = p.now + stallGrace
	}
	c.firesAt = rc.Never
	if p.err != nil || p.now < c.graceUntil {
		return
	}

	if p.now >= c.sendDelayedAt {
		p.sendDelayedLocked()
	}
	p.cm.Advance(p.timeLocked())
	for {
		a := c.alarms.Due(p.now)
		if a == nil {
			return
		}
		a.Owner.onAlarmLocked()
	}
}

// excuseSilenceLocked keeps the time d, in which this process has just not run, from
// counting against any peer. Each timeout has a margin of a sixteenth for shorter stalls.
func (p *port) excuseSilenceLocked(d time.Duration) {
	for _, q := range p.qps {
		if d > q.timers.rc.ProgressTimeout/16 {
			q.rc.ExcuseSilence(p.now, d)
		}
	}
	for _, g := range p.keepalives {
		if g.probed != nil && d > g.key.progressTimeout/16 {
			g.silentSince = min(g.silentSince+d, p.now)
		}
	}
}
