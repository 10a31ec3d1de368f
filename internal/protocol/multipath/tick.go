package multipath

import (
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/instant"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A ticker is the connection's one timer. It fires every tickPeriod while this end
// owes an ack or the peer's is nearly overdue, and otherwise only when something is due.
// It is off while the connection is idle and has a subflow, whose shared path then watches.
type ticker struct {
	timer *time.Timer
	at    time.Time // when it is set to fire
	soon  bool      // it is set to fire within tickPeriod
	// lateTicks counts the ticks in a row that ran late, and so suspected no subflow.
	lateTicks int
	// starvedUntil is how long a congested subflow has put off the failure timeout.
	starvedUntil time.Time
}

// capToTimeoutFraction returns d, or 1/n of the failure timeout if that is less.
func (c *Conn) capToTimeoutFraction(d, n time.Duration) time.Duration {
	return min(d, c.config.Timeout/n)
}

func (c *Conn) probeInterval() time.Duration { return c.capToTimeoutFraction(probePeriod, 8) }

// tickSoon makes sure that there is a tick within tickPeriod.
func (c *Conn) tickSoon() {
	if !c.ticker.soon && c.started {
		c.ticker.soon = true
		c.tickAt(time.Now().Add(c.capToTimeoutFraction(tickPeriod, 16)))
	}
}

// tickAt sets the timer for at, or for the end of the failure timeout if that is sooner.
func (c *Conn) tickAt(at time.Time) {
	if c.failureDeadline().Before(at) {
		c.adoptPathEvidence(time.Now())
		at = instant.Earlier(at, c.failureDeadline())
	}
	t := &c.ticker
	t.at = at
	if c.err != nil {
		return
	}
	if t.timer == nil {
		t.timer = time.AfterFunc(time.Until(at), c.tick)
	} else {
		t.timer.Reset(time.Until(at))
	}
}

// tick sends delayed acks, and acts on timeouts. It takes c.mu.
func (c *Conn) tick() {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	t := &c.ticker
	t.soon = false
	// A late tick means that this process was held up. Acks may then be waiting
	// that it has not seen yet, so silence is no evidence against a subflow.
	late := now.Sub(t.at)
	if late > 2*tickPeriod && t.lateTicks < maxLateTicks {
		t.lateTicks++
	} else {
		t.lateTicks = 0
	}
	if late > maxLateness && c.lastWorked.Before(t.at) {
		c.lastWorked = c.lastWorked.Add(late)
	}

	for sf := range c.subflows {
		if sf.deferred && sf.consumed < sf.arrivedAtTick {
			c.in.readerAbsent = true
		}
	}
	c.receiveDeferred()
	if c.err == nil && c.timedOut(now) {
		c.fail(c.noPathError())
	}
	if c.err != nil {
		return
	}
	next := now.Add(c.probeInterval())
	for sf := range c.subflows {
		due := c.tickSubflow(sf, now)
		if due.Before(next) && due.After(now) {
			next = due
		}
	}
	if c.active != nil && c.in.hasUpdate() {
		c.active.ackNow()
	}
	c.updateActive()
	if !t.soon && !c.idle() {
		c.tickAt(next)
	}
	c.flushMayUnlock()
}

// idle reports whether the connection has a subflow that works, and waits for nothing.
func (c *Conn) idle() bool {
	for sf := range c.subflows {
		if sf.awaitingAck() || sf.recovering() {
			return false
		}
	}
	return c.active != nil
}

// tickSubflow does what is due on sf, and returns when more will be due, or zero.
func (c *Conn) tickSubflow(sf *subflow, now time.Time) (next time.Time) {
	s := sf.slot
	sf.arrivedAtTick = sf.arrived
	if sf.ackDelayed {
		sf.ackNow()
	}
	if sf.recovering() && !now.Before(s.holdDownUntil) {
		sf.health = healthGood
		s.redial.backoff = 0
	}
	if sf.deferred {
		c.tickSoon()
	}
	if !sf.suspect() && sf.awaitingAck() {
		var queued bool
		next, queued = c.checkQueued(sf, now)
		if !queued {
			next = c.checkAck(sf, now)
		}
	}
	if sf.suspect() && sf.awaitingAck() {
		return c.redialDeadline(sf, now)
	}
	if sf.recovering() && (next.IsZero() || s.holdDownUntil.Before(next)) {
		return s.holdDownUntil
	}
	return next
}

// noPathError returns the error for the failure timeout, which says what went wrong
// on each path.
func (c *Conn) noPathError() error {
	err := fmt.Errorf("%w: no path has worked for %v", verbs.ErrPeerLost, c.config.Timeout)
	for i := range c.slots {
		if s := &c.slots[i]; s.err != nil {
			// One path's cause is not the connection's, so it is added only as text.
			err = fmt.Errorf("%w; path %d: %s", err, i, s.err.Error())
		}
	}
	return err
}
