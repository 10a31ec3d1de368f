package multipath

import (
	"math"
	"time"
)

// place chooses a path for the next size bytes, and says how many it takes. It
// returns nil if they have to wait.
func (c *Conn) place(size int64, now time.Time) (*path, int64) {
	p, least := c.active, int64(minFrame)
	if c.stripe && p != nil {
		p, least = c.share(size, now), minRun
	}
	if p == nil || len(p.pending) > 0 {
		return nil, 0
	}
	room := int64(p.link.WriteSpace())
	if room == 0 {
		return nil, 0
	}
	return p, min(size, p.meter.frame(least), max(room-headerLen, smallFrame))
}

// carries reports whether p is to be given data.
func (c *Conn) carries(p *path) bool {
	return p == c.active || c.stripe && c.active != nil && !p.gone() && !p.suspect.raised && p.resting == c.active.resting
}

// share returns the path that would deliver a frame first, among those that may
// take one now.
func (c *Conn) share(size int64, now time.Time) *path {
	switch out := &c.out; {
	case out.last != nil && out.run < minRun && c.carries(out.last):
		return out.last
	case size < minRun && c.active.inFlight() < minRun:
		return c.active // which is the one that the peer polls
	}
	fastest := c.active
	for p := range c.paths {
		if c.carries(p) && p.meter.rate() > fastest.meter.rate() {
			fastest = p
		}
	}
	// Data that takes longer than this would leave the fastest path idle for want
	// of room in the window.
	horizon := fastest.meter.delivery(c.out.window / 2)

	var best *path
	soonest := time.Duration(math.MaxInt64)
	for p := range c.paths {
		if !c.carries(p) || len(p.pending) > 0 || p.inFlight() >= p.meter.capacity(now) {
			continue
		}
		if p.inFlight() < minBusy && now.Sub(p.meter.used) > rateLife {
			p.meter.forget()
		}
		at := p.meter.delivery(p.inFlight() + min(size, p.meter.frame(minRun)))
		if at < soonest && (p == fastest || at <= horizon) && p.link.WriteSpace() > 0 {
			best, soonest = p, at
		}
	}
	return best
}

// overtake is for a striping writer that finds the window full. If the data that
// the peer needs next is on a slow path while a much faster one is idle, it has
// that data sent again, and reports so.
func (c *Conn) overtake() bool {
	for slow := range c.paths {
		slow.carried.drop(c.out.acked)
		n := slow.inFlight()
		if n < minBusy || len(slow.carried) == 0 || slow.carried[0].start != c.out.acked {
			continue
		}
		for fast := range c.paths {
			idle := c.carries(fast) && fast.inFlight() < minBusy && fast.meter.rate() > 0
			if idle && (slow.meter.rate() == 0 || 2*fast.meter.delivery(n) < slow.meter.delivery(n)) {
				c.requeue(slow)
				c.out.last, c.out.run = fast, 0
				return true
			}
		}
	}
	return false
}

// urgeEvery returns how much may be sent on p before an answer is needed at once:
// to free the replay buffer, or to keep a striped path busy.
func (c *Conn) urgeEvery(p *path) int64 {
	if c.stripe {
		return max(minBusy, p.inFlight()/4)
	}
	return c.maxWindow / 4
}
