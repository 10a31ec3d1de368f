package multipath

import (
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/instant"
)

// This file decides when a subflow's ack is overdue.
//
// Silence alone does not tell a dead path from a peer that has paused, so the ack
// timeout has to be long. But a pause silences every path. A subflow that has been
// silent for a little longer than an ack may be delayed is therefore cross-checked:
// it is probed, and so are the others.
//
//   - If only another answers, the peer is running, and the subflow is suspected
//     without waiting for the ack timeout.
//   - If none answers, the peer has probably paused, and the ack timeout is put off.

// A crossCheck compares a silent subflow with the others. It ends with the silence.
type crossCheck struct {
	probedAt time.Time // zero if there is no check
	// transportAcked is the transport's count of acks at probedAt.
	transportAcked uint64
	// answeredAt is when another subflow answered, or zero if none has. peerDelay is
	// how much longer than its round trip that took.
	answeredAt time.Time
	peerDelay  time.Duration
	// suspectAt is when the subflow becomes suspect early, or zero if it does not.
	suspectAt time.Time
}

// ackTimeout returns how long sf may be silent while it owes an ack. transportRTT is
// the round trip that its transport reports, or zero if that is not known.
func (c *Conn) ackTimeout(sf *subflow, transportRTT time.Duration, now time.Time) time.Duration {
	rtt := max(sf.meter.rtt, transportRTT)
	d := max(minAckTimeout, ackSlack+max(2*rtt, sf.meter.longestSilence(now)*3/2))
	switch {
	case sf.meter.rtt == 0:
		d = max(d, initialAckTimeout)
	case c.standsBy(sf):
		d *= standbyFactor
	}
	return c.limitWait(d, 4, 2*rtt)
}

// standsBy reports whether no data depends on sf, and no caller of Check.
func (c *Conn) standsBy(sf *subflow) bool {
	return !c.carriesData(sf) && len(sf.unacked) == 0 && sf.acked >= sf.checkedEnd
}

// checkAck suspects sf if its ack is overdue, and otherwise returns when to check again.
func (c *Conn) checkAck(sf *subflow, now time.Time) (next time.Time) {
	checkAt := c.advanceCrossCheck(sf, now)
	if sf.suspect() {
		return now
	}
	next = c.checkAckTimeout(sf, now)
	if checkAt.IsZero() || sf.suspect() {
		return next
	}
	if checkAt.Sub(now) < tickPeriod {
		c.tickBy(checkAt)
	}
	return instant.Earlier(next, checkAt)
}

// tickBy makes sure that there is a tick by at, and also within tickPeriod.
func (c *Conn) tickBy(at time.Time) {
	c.tickSoon()
	if at.Before(c.ticker.at) {
		c.tickAt(at)
	}
}

// checkAckTimeout suspects sf if its ack timeout has passed, and otherwise returns when
// to check again.
func (c *Conn) checkAckTimeout(sf *subflow, now time.Time) (next time.Time) {
	timeout := c.ackTimeout(sf, 0, now)
	// The transport is asked early, because an adapter dates an ack by when it was asked.
	if askAt := sf.lastHeard().Add(timeout / 4); now.Before(askAt) {
		return askAt
	}
	rtt := sf.askTransport(now)
	timeout = c.ackTimeout(sf, rtt, now)
	if rtt == 0 && sf.meter.rtt == 0 {
		timeout = c.capToTimeoutFraction(unknownAckTimeout, 4)
	}
	deadline := sf.lastHeard().Add(timeout)
	if check := &sf.crossCheck; !check.answeredAt.IsZero() {
		// A peer that has just resumed needs a moment to answer on every path.
		deadline = instant.Later(deadline, check.answeredAt.Add(min(check.peerDelay, timeout/2)))
	} else if c.peerSeemsPaused(sf, now) {
		deadline = instant.Later(deadline, sf.lastHeard().Add(c.capToTimeoutFraction(maxPeerPause, 8)))
	}
	if !now.Before(deadline) && c.ticker.lateTicks == 0 {
		c.suspectSilent(sf, now)
		return now
	}
	// Ticks come often before the deadline, to show whether this process is running.
	next = deadline.Add(-minAckTimeout)
	if !now.Before(next) {
		c.tickSoon()
	}
	return next
}

func (c *Conn) suspectSilent(sf *subflow, now time.Time) {
	c.suspectAndTellPeer(sf, fmt.Errorf("no answer for %v", now.Sub(sf.lastHeard()).Round(time.Millisecond)))
}

// peerSeemsPaused reports whether there are other subflows in use, and all of them are
// late with an ack as sf is.
func (c *Conn) peerSeemsPaused(sf *subflow, now time.Time) (paused bool) {
	for other := range c.subflows {
		if other == sf || other.suspect() {
			continue
		}
		if !other.awaitingAck() || now.Sub(other.lastHeard()) < other.meter.expectedSilence() {
			return false
		}
		paused = true
	}
	return paused
}

// advanceCrossCheck does the step of the check of sf that is due. It returns when the
// next step is, or zero if no step waits for a time.
func (c *Conn) advanceCrossCheck(sf *subflow, now time.Time) (next time.Time) {
	check := &sf.crossCheck
	switch {
	case sf.meter.rtt == 0:
		return time.Time{}
	case check.probedAt.IsZero():
		wait := sf.meter.expectedSilence()
		if c.standsBy(sf) {
			wait *= standbyFactor
		}
		if startAt := sf.silentSince.Add(wait); now.Before(startAt) {
			return startAt
		}
		c.startCrossCheck(sf, now)
	case check.suspectAt.IsZero() || now.Before(check.suspectAt):
	case now.Sub(check.suspectAt) > timerSlack:
		// This process was held up, and may not have seen an ack that has arrived.
		check.suspectAt = now.Add(minAnswerLag)
	case sf.transportStalled(now):
		c.suspectSilent(sf, now)
	default:
		check.suspectAt = time.Time{} // the path is only slow
	}
	return check.suspectAt
}

func (c *Conn) startCrossCheck(sf *subflow, now time.Time) {
	for other := range c.subflows {
		if !other.suspect() && other.crossCheck.probedAt.IsZero() {
			c.probe(other)
		}
	}
	sf.crossCheck = crossCheck{probedAt: now, transportAcked: sf.stream.Delivery().Acked}
}

// transportStalled reports whether no packet has got through on sf, in either direction,
// since its cross-check began.
func (sf *subflow) transportStalled(now time.Time) bool {
	d := sf.stream.Delivery()
	arrived := d.SinceArrival > 0 && d.SinceArrival < now.Sub(sf.crossCheck.probedAt)
	return d.Pending && d.Acked == sf.crossCheck.transportAcked && !arrived
}

// recordAnswer tells the other subflows' cross-checks that an ack has come on answered.
func (c *Conn) recordAnswer(answered *subflow, now time.Time) {
	for sf := range c.subflows {
		check := &sf.crossCheck
		if check.probedAt.IsZero() || !check.answeredAt.IsZero() || sf.suspect() || answered.suspect() {
			continue
		}
		took := now.Sub(check.probedAt)
		if answered.awaitingAck() && took < answered.meter.rtt {
			continue // the ack may be from before a pause
		}
		check.answeredAt = now
		check.peerDelay = max(took-answered.meter.rtt, 0)
		// There is no hurry if only a probe waits for the ack.
		if sf.acked < max(sf.neededEnd, sf.checkedEnd) {
			check.suspectAt = now.Add(max(sf.meter.allowedLag(now), check.peerDelay/2))
			c.tickBy(check.suspectAt)
		}
	}
}

// recordArrival restarts the ack timeout because bytes have arrived on sf. The ack
// may be queued behind them. If only the outward direction is cut, it is the peer
// that notices.
func (sf *subflow) recordArrival(now time.Time) {
	silence := now.Sub(sf.silentSince)
	sf.silentSince = now
	if sf.awaitingAck() {
		sf.recordWait(silence, now)
	}
	switch {
	case sf.suspect():
		// One long silence may be an outage, but a second shows the pace of the path.
		longest := sf.suspicion.longestSilence
		sf.meter.recordSilence(min(silence, longest), now)
		sf.suspicion.longestSilence = max(silence, longest)
	case sf.awaitingAck():
		sf.meter.recordSilence(silence, now)
	}
	if answeredAt := sf.crossCheck.answeredAt; !answeredAt.IsZero() {
		sf.meter.recordLag(now.Sub(answeredAt), now)
	}
	sf.crossCheck = crossCheck{}
}
