package multipath

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/instant"
	"github.com/rdmaconn/rdmaconn/internal/verbs/liveness"
)

// This file decides how long a subflow may be silent.
//
// Frames are the first evidence that a path works. On a slow link one of them can
// take seconds, and an ack waits behind all the data that is queued. So before a
// timeout takes effect, the subflow's transport is asked whether packets are still
// getting through. That may cost a system call, and is not done otherwise.

// limitWait returns the wait d, cut to 1/n of the failure timeout. But the wait must
// outlast need if half of the failure timeout allows that, or a short failure timeout
// would make every distant path look dead.
func (c *Conn) limitWait(d, n, need time.Duration) time.Duration {
	return min(max(c.capToTimeoutFraction(d, n), c.capToTimeoutFraction(need, 2)), maxWait)
}

// redialDeadline returns when the path of sf, which is suspect, is to be dialed again.
// A subflow that is still working through its queue is left to finish, because a new
// one would have to begin the same work again.
func (c *Conn) redialDeadline(sf *subflow, now time.Time) time.Time {
	sf.askTransport(now)
	// When a path is back, its transports need time to retransmit.
	since := instant.Later(sf.suspicion.since, sf.slot.path.lastFailure().restoredAt)
	return instant.Later(since, sf.lastHeard()).Add(c.redialDelay(sf, now))
}

// redialDelay returns how long a suspect subflow may be silent before it is replaced.
func (c *Conn) redialDelay(sf *subflow, now time.Time) time.Duration {
	delay := c.ownRedialDelay(sf, now)
	if wait, servingUntil := sf.queueWait(now); now.Before(servingUntil) && c.active != nil {
		return max(delay, min(2*wait, maxWait)) // a new subflow would join the same queue
	}
	return delay
}

// ownRedialDelay is redialDelay by the subflow's own evidence.
func (c *Conn) ownRedialDelay(sf *subflow, now time.Time) time.Duration {
	if sf.transport.workedAt.After(sf.suspicion.overdueAt) {
		return c.capToTimeoutFraction(maxWait, 2) // the path is slow or congested, and not cut
	}
	s := sf.slot
	// On a congested path, each new subflow is starved in its turn, so the delay doubles.
	backedOff := c.capToTimeoutFraction(redialAfter, 8) << min(s.recentFaults(now), 4)
	need := max(backedOff, redialRoundTrips*s.roundTrip+2*sf.suspicion.usualSilence)
	return c.capToTimeoutFraction(min(need, maxWait), 2)
}

// failureDeadline returns when to ask next whether the connection has timed out.
func (c *Conn) failureDeadline() time.Time {
	return instant.Later(c.lastWorked.Add(c.config.Timeout), c.ticker.starvedUntil)
}

// timedOut reports whether no path has worked for the failure timeout.
//
// Congestion can hold up one connection's frames at either end while others get through.
// A transport has the evidence of all the connections on its path, and ends its subflow
// if the peer is lost. So the decision is left to one that is starved, or that would
// notice a stopped peer, until the stall limit.
func (c *Conn) timedOut(now time.Time) bool {
	if now.Before(c.failureDeadline()) {
		return false
	}
	c.adoptPathEvidence(now)
	for sf := range c.subflows {
		sf.askTransport(now)
		// Older evidence may come from the kernel of a peer that had already stopped.
		if at := sf.transport.workedAt; now.Sub(at) < c.config.Timeout/2 {
			c.lastWorked = instant.Later(c.lastWorked, at)
		}
		transportDecides := sf.transport.starved || sf.slot.info.HearsProcess
		if transportDecides && now.Sub(c.lastWorked) < liveness.StallLimit(c.config.Timeout) {
			c.ticker.starvedUntil = now.Add(c.config.Timeout / 32)
		}
	}
	return !now.Before(c.failureDeadline())
}

// transportState is what a subflow has learned from its queue pair.
type transportState struct {
	heardAt  time.Time // when a packet last showed that the path is not silent
	workedAt time.Time // when one last showed that it works in both directions
	// drained means that the transport has had nothing to deliver since the peer's
	// last ack. Its own acks then prove nothing: they are for keepalives, and may come
	// from a proxy, or from the kernel of a stopped process.
	drained bool
	// starved is the transport's last verbs.Delivery.Starved.
	starved bool
}

// askTransport updates sf.transport, and returns the transport's round trip.
func (sf *subflow) askTransport(now time.Time) time.Duration {
	d := sf.stream.Delivery()
	t := &sf.transport
	if !t.drained {
		t.workedAt = instant.Later(t.workedAt, now.Add(-d.SinceAck))
	}
	t.drained = t.drained || !d.Pending
	t.starved = d.Starved
	if d.SinceArrival > 0 {
		arrival := now.Add(-d.SinceArrival)
		t.heardAt = instant.Later(t.heardAt, arrival)
		if !d.Pending {
			t.workedAt = instant.Later(t.workedAt, arrival)
		}
	}
	t.heardAt = instant.Later(t.heardAt, t.workedAt)
	return min(d.RoundTrip, maxRoundTrip)
}

// lastHeard returns when the current silence of sf began.
func (sf *subflow) lastHeard() time.Time { return instant.Later(sf.silentSince, sf.transport.heardAt) }
