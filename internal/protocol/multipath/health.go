package multipath

import (
	"errors"
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Why a path is not trusted.
var (
	errPeerDoubts = errors.New("the peer hears nothing on it")
	errLinkDown   = errors.New("its link is down")
	errReplaced   = errors.New("it was dialed again")
)

// A suspicion lasts until the peer answers something that was sent after it.
type suspicion struct {
	raised bool
	since  time.Time
	until  int64
	// patience is what the path had.
	patience time.Duration
}

// A clock is the connection's one timer.
type clock struct {
	timer *time.Timer
	at    time.Time // when it is to ring
	soon  bool      // which is within a tick
	// excuses counts the ticks in a row that were too late to judge by.
	excuses int
	// worked is when any path last did.
	worked time.Time
}

// part returns d, or 1/n of the failure timeout if that is less.
func (c *Conn) part(d, n time.Duration) time.Duration { return min(d, c.config.Timeout/n) }

func (c *Conn) tickSoon() {
	if !c.clock.soon && c.started {
		c.clock.soon = true
		c.tickAt(time.Now().Add(c.part(tickPeriod, 16)))
	}
}

func (c *Conn) tickAt(t time.Time) {
	k := &c.clock
	if end := k.worked.Add(c.config.Timeout); end.Before(t) {
		t = end
	}
	switch k.at = t; {
	case c.err != nil:
	case k.timer == nil:
		k.timer = time.AfterFunc(time.Until(t), c.tick)
	default:
		k.timer.Reset(time.Until(t))
	}
}

// tick sends the answers that were put off, and judges and checks the paths.
func (c *Conn) tick() {
	c.mu.Lock()
	defer c.mu.Unlock()
	k, now := &c.clock, time.Now()
	k.soon = false
	// If this process was held up, answers may be waiting that it has yet to see.
	const maxExcuses = 2
	if now.Sub(k.at) > 2*tickPeriod && k.excuses < maxExcuses {
		k.excuses++
	} else {
		k.excuses = 0
	}

	for p := range c.paths {
		c.in.absent = c.in.absent || p.backlog && p.consumed < p.overdue
	}
	c.catchUp()
	if c.err == nil && now.Sub(k.worked) >= c.config.Timeout {
		c.fail(c.noPathError())
	}
	if c.err != nil {
		return
	}
	next := now.Add(c.part(probePeriod, 8))
	for p := range c.paths {
		if due := c.tend(p, now); due.Before(next) && due.After(now) {
			next = due
		}
	}
	if c.active != nil && c.in.news() {
		c.active.due = true
	}
	if c.review(); !k.soon {
		c.tickAt(next)
	}
	c.flush()
}

// tend does what is due on p, and returns when more will be.
func (c *Conn) tend(p *path, now time.Time) (next time.Time) {
	p.due, p.overdue = p.due || p.owed, p.arrived
	if p.resting && !now.Before(p.slot.restUntil) && !p.suspect.raised {
		p.resting, p.slot.repair.backoff = false, 0
	}
	if p.waiting() && !p.suspect.raised && c.clock.excuses == 0 {
		if d := c.patience(p, now); now.Sub(p.quietFrom) >= d {
			c.suspect(p, fmt.Errorf("no answer for %v", d.Round(time.Millisecond)))
		}
	}
	if p.backlog || p.waiting() && !p.suspect.raised {
		c.tickSoon()
	}
	if p.suspect.raised {
		return p.suspect.since.Add(c.part(redialAfter, 8))
	}
	if next = p.worked.Add(c.part(probePeriod, 8)); !p.waiting() && !now.Before(next) {
		c.probe(p)
	}
	if p.resting && p.slot.restUntil.Before(next) {
		return p.slot.restUntil
	}
	return next
}

// patience returns how long p may be silent while it owes an answer.
func (c *Conn) patience(p *path, now time.Time) time.Duration {
	d := max(minPatience, answerSlack+max(2*p.meter.rtt, p.meter.silence(now)*3/2))
	switch {
	case p.meter.rtt == 0:
		d = firstPatience
	case !c.carries(p) && len(p.carried) == 0:
		d *= standbyFactor
	}
	return c.part(d, 4)
}

// hear notes that something has arrived on p. That counts as an answer, which may
// be queued behind it: if only the way out is cut, it is the peer that notices.
func (c *Conn) hear(p *path, now time.Time) {
	if p.waiting() && !p.suspect.raised {
		p.meter.waited(now.Sub(p.quietFrom), now)
	}
	p.quietFrom = now
}

// acknowledge notes that n more bytes on p have reached the peer.
func (c *Conn) acknowledge(p *path, n int64, now time.Time) {
	if !p.suspect.raised {
		p.meter.delivered(n, p.inFlight(), now)
	}
	p.acked += n
	p.meter.roundTrip(p.acked, max(p.meter.rtt, minPatience)*falseAlarmFactor, now)
	p.carried.drop(c.out.acked)
	if c.markWorking(p, now); !p.suspect.raised || p.acked < p.suspect.until {
		return
	}
	s, rest := p.slot, shortRest
	if now.Sub(p.suspect.since) < falseAlarmFactor*p.suspect.patience {
		p.meter.waited(p.suspect.patience, now)
	} else {
		s.fault(now)
		rest = s.rest()
	}
	if until := now.Add(rest); until.After(s.restUntil) {
		s.restUntil = until
	}
	p.suspect, p.resting, p.meter.busySince, s.err = suspicion{}, true, now, nil
	c.review()
	c.tickSoon()
}

func (c *Conn) markWorking(p *path, now time.Time) { p.worked, c.clock.worked = now, now }

func (s *slot) fault(now time.Time) {
	if now.Sub(s.lastFault) > faultMemory {
		s.faults = 0
	}
	s.faults, s.lastFault = s.faults+1, now
}

// rest returns how long the slot's path has to work before it is preferred again.
func (s *slot) rest() time.Duration { return min(firstRest<<min(max(s.faults-1, 0), 8), maxRest) }

// suspect stops using p, and has the peer do the same.
func (c *Conn) suspect(p *path, why error) {
	if !p.suspect.raised && c.started {
		c.warn(p)
		c.doubt(p, why)
	}
}

func (c *Conn) warn(about *path) {
	for p := range c.paths {
		if p != about && !p.suspect.raised && c.started {
			p.doubts |= 1 << about.slot.index
			c.probe(p)
		}
	}
}

// doubt stops using p until it has answered again.
func (c *Conn) doubt(p *path, why error) {
	if p.suspect.raised {
		return
	}
	now := time.Now()
	p.suspect = suspicion{raised: true, since: now, patience: c.patience(p, now)}
	p.suspect.until = c.probe(p)
	p.slot.err = why
	p.slot.Suspicions++
	c.requeue(p)
	c.review()
	c.tickSoon()
}

// lose gives up p.
func (c *Conn) lose(p *path, why error) {
	p.slot.path, p.slot.err = nil, why
	p.slot.fault(time.Now())
	c.workers.Go(p.link.Abort)
	c.requeue(p)
	if why != errReplaced {
		c.warn(p)
	}
	// With nothing at stake, a peer that hangs up its last path has gone for good.
	unneeded := !c.started || c.in.complete
	if c.alone() && unneeded && errors.Is(why, verbs.ErrDisconnected) {
		c.fail(why)
	}
	c.review()
}

// alone reports whether there is no path at all.
func (c *Conn) alone() bool {
	for range c.paths {
		return false
	}
	return true
}

// review chooses the active path, and acts on whatever has changed.
func (c *Conn) review() {
	if c.err != nil {
		return
	}
	var best *path
	for p := range c.paths {
		// Among resting paths there is nothing to gain by moving.
		if !p.suspect.raised && (best == nil || best.resting && (!p.resting || p == c.active)) {
			best = p
		}
	}
	if c.source != nil && (c.source.gone() || c.source.suspect.raised) {
		c.source = nil
	}
	stranded := best == nil && c.active != nil
	c.active = best
	for i := range c.slots {
		c.considerRepair(&c.slots[i], stranded)
	}
	if c.report() {
		c.wake()
	}
}

// noPathError says what became of each path.
func (c *Conn) noPathError() error {
	err := fmt.Errorf("%w: no path has worked for %v", verbs.ErrPeerLost, c.config.Timeout)
	for i := range c.slots {
		if s := &c.slots[i]; s.err != nil {
			// One path's cause is not the connection's, so it is not matchable.
			err = fmt.Errorf("%w; path %d: %s", err, i, s.err.Error())
		}
	}
	return err
}
