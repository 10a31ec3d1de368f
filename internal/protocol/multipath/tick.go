package multipath

import (
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A ticker is the connection's one timer. It fires every tickPeriod while an ack is
// owed in either direction, and otherwise only when a probe or a timeout is due.
type ticker struct {
	timer *time.Timer
	at    time.Time // when it is set to fire
	soon  bool      // it is set to fire within tickPeriod
	// lateTicks counts the ticks in a row that ran late, and so suspected no subflow.
	lateTicks int
}

// capToTimeoutFraction returns d, or 1/n of the failure timeout if that is less.
func (c *Conn) capToTimeoutFraction(d, n time.Duration) time.Duration {
	return min(d, c.config.Timeout/n)
}

func (c *Conn) probeInterval() time.Duration { return c.capToTimeoutFraction(probePeriod, 8) }
func (c *Conn) redialDelay() time.Duration   { return c.capToTimeoutFraction(redialAfter, 8) }

// tickSoon makes sure that there is a tick within tickPeriod.
func (c *Conn) tickSoon() {
	if !c.ticker.soon && c.started {
		c.ticker.soon = true
		c.tickAt(time.Now().Add(c.capToTimeoutFraction(tickPeriod, 16)))
	}
}

// tickAt sets the timer for at, or for the end of the failure timeout if that is sooner.
func (c *Conn) tickAt(at time.Time) {
	if failAt := c.lastWorked.Add(c.config.Timeout); failAt.Before(at) {
		at = failAt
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

// tick sends delayed acks and probes, and acts on timeouts. It takes c.mu.
func (c *Conn) tick() {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	t := &c.ticker
	t.soon = false
	// A late tick means that this process was held up. Acks may then be waiting
	// that it has not seen yet, so silence is no evidence against a subflow.
	if now.Sub(t.at) > 2*tickPeriod && t.lateTicks < maxLateTicks {
		t.lateTicks++
	} else {
		t.lateTicks = 0
	}

	for sf := range c.subflows {
		if sf.deferred && sf.consumed < sf.arrivedAtTick {
			c.in.readerAbsent = true
		}
	}
	c.receiveDeferred()
	if c.err == nil && now.Sub(c.lastWorked) >= c.config.Timeout {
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
	if !t.soon {
		c.tickAt(next)
	}
	c.flushMayUnlock()
}

// tickSubflow does what is due on sf, and returns when more will be due.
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
	if sf.awaitingAck() && !sf.suspect() && c.ticker.lateTicks == 0 {
		if timeout := c.ackTimeout(sf, now); now.Sub(sf.silentSince) >= timeout {
			c.suspectAndTellPeer(sf, fmt.Errorf("no answer for %v", timeout.Round(time.Millisecond)))
		}
	}
	if sf.deferred || (sf.awaitingAck() && !sf.suspect()) {
		c.tickSoon()
	}
	if sf.suspect() {
		return sf.suspicion.since.Add(c.redialDelay())
	}
	nextProbe := sf.lastWorked.Add(c.probeInterval())
	if !sf.awaitingAck() && !now.Before(nextProbe) {
		c.probe(sf)
	}
	if sf.recovering() && s.holdDownUntil.Before(nextProbe) {
		return s.holdDownUntil
	}
	return nextProbe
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
