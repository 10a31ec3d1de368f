package multipath

import (
	"math"
	"time"
)

// schedule chooses a subflow for the next size bytes, and returns how many of them
// it takes. It returns nil if they have to wait.
func (c *Conn) schedule(size int64, now time.Time) (*subflow, int64) {
	sf := c.active
	frameFloor := int64(minFrame)
	if c.stripe && sf != nil {
		sf = c.chooseStriped(size, now)
		frameFloor = minRun
	}
	if sf == nil || len(sf.unsent) > 0 {
		return nil, 0
	}
	space := int64(sf.stream.WriteSpace())
	if space == 0 {
		return nil, 0
	}
	return sf, min(size, sf.meter.frameLimit(frameFloor), max(space-headerLen, smallFrame))
}

// carriesData reports whether sf may be given data. With striping, that is true of
// every subflow that is as healthy as the active one.
func (c *Conn) carriesData(sf *subflow) bool {
	if sf == c.active {
		return true
	}
	return c.stripe && c.active != nil && !sf.lost() && sf.health == c.active.health
}

// chooseStriped returns the subflow that would deliver a frame first, among those
// that can take one now, or nil. There must be an active subflow.
func (c *Conn) chooseStriped(size int64, now time.Time) *subflow {
	out := &c.out
	if out.runSubflow != nil && out.runBytes < minRun && c.carriesData(out.runSubflow) {
		return out.runSubflow
	}
	if size < minRun && c.active.inFlight() < minRun {
		return c.active // the peer polls this one, so a small write arrives soonest here
	}
	fastest := c.active
	for sf := range c.subflows {
		if c.carriesData(sf) && sf.meter.rate() > fastest.meter.rate() {
			fastest = sf
		}
	}
	// Data that takes longer than this would let the window fill up, and so leave
	// the fastest subflow idle.
	maxTime := fastest.meter.deliveryTime(out.window / 2)

	var best *subflow
	bestTime := time.Duration(math.MaxInt64)
	for sf := range c.subflows {
		if !c.carriesData(sf) || len(sf.unsent) > 0 || sf.inFlight() >= sf.meter.inFlightLimit(now) {
			continue
		}
		if sf.inFlight() < minBusy {
			sf.meter.expireRate(now)
		}
		if sf.meter.tooSlowBeside(&fastest.meter) {
			continue
		}
		t := sf.meter.deliveryTime(sf.inFlight() + min(size, sf.meter.frameLimit(minRun)))
		if t < bestTime && (sf == fastest || t <= maxTime) && sf.stream.WriteSpace() > 0 {
			best, bestTime = sf, t
		}
	}
	return best
}

// retransmitOnFaster is for a striping writer that finds the window full. If the
// data that the peer needs next is on a slow subflow while a much faster one is
// idle, it queues that data for retransmission, and returns true.
func (c *Conn) retransmitOnFaster() bool {
	for slow := range c.subflows {
		slow.unacked.drop(c.out.acked)
		n := slow.inFlight()
		if n < minBusy || len(slow.unacked) == 0 || slow.unacked[0].start != c.out.acked {
			continue
		}
		for fast := range c.subflows {
			idle := c.carriesData(fast) && fast.inFlight() < minBusy && fast.meter.rate() > 0
			if idle && (slow.meter.rate() == 0 || 2*fast.meter.deliveryTime(n) < slow.meter.deliveryTime(n)) {
				c.queueRetransmit(slow)
				c.out.startRun(fast)
				return true
			}
		}
	}
	return false
}

// urgentAckInterval returns how many bytes may be sent on sf before an ack is needed
// at once, either to free the send buffer or to keep a striped subflow busy.
func (c *Conn) urgentAckInterval(sf *subflow) int64 {
	if c.stripe {
		return max(minBusy, sf.inFlight()/4)
	}
	return c.maxWindow / 4
}
