package multipath

import (
	"errors"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/instant"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Why a subflow is suspect or has been dropped.
var (
	errPeerDoubts = errors.New("the peer hears nothing on it")
	errLinkDown   = errors.New("its link is down")
	errReplaced   = errors.New("it was dialed again")
)

// A health says whether a subflow can be given data.
//
//	healthGood -> healthSuspect <-> healthRecovering -> healthGood
//
// A slot's first subflow begins as good, and later ones as recovering. A subflow
// can be dropped in any state.
type health uint8

const (
	// healthGood means that the subflow acknowledges in time.
	healthGood health = iota
	// healthSuspect means that an ack is overdue, the link is down, the peer
	// suspects the subflow or its shared path has failed. It lasts until the peer
	// acknowledges a later frame, or that path is restored.
	healthSuspect
	// healthRecovering means that the subflow works again, but is used only if no
	// good one is left. It lasts for the slot's hold-down, so that traffic does not
	// keep returning to a path that flaps.
	healthRecovering
)

// A suspicion records how a subflow became suspect.
type suspicion struct {
	since      time.Time
	overdueAt  time.Time     // since, or the end of the ack timeout if that was put off
	probePos   int64         // an ack of this position ends the suspicion
	ackTimeout time.Duration // the subflow's ack timeout at the time
	// usualSilence is the meter's longest silence at the time, and longestSilence the
	// longest that has ended since.
	usualSilence, longestSilence time.Duration
}

// handleAck records that n more bytes of sf have reached the peer.
func (c *Conn) handleAck(sf *subflow, n int64, now time.Time) {
	// An outage says nothing of the rate, but a first run that is overdue does.
	if !sf.suspect() || sf.meter.busyBytes < minRun {
		sf.meter.recordDelivery(n, sf.inFlight(), now)
	}
	if sf.hasDataInFlight() {
		c.out.recordProgress(now)
	}
	// An ack that was not asked for can be of bytes that arrived before a cut.
	awaited := sf.awaitingAck()
	sf.acked += n
	sf.transport.drained = false
	sf.meter.updateRTT(sf.acked, max(sf.meter.rtt, minAckTimeout)*falseAlarmFactor, now)
	sf.slot.roundTrip = min(sf.meter.rtt, maxRoundTrip)
	sf.unacked.drop(c.out.acked)
	c.markWorking(sf, now)
	if awaited && sf.suspect() && sf.acked >= sf.suspicion.probePos {
		c.markRecovering(sf, now)
	}
	if awaited && !sf.suspect() {
		sf.slot.path.recordAnswer(&sf.member, now)
	}
}

func (c *Conn) markWorking(sf *subflow, now time.Time) {
	sf.lastWorked = now
	c.lastWorked = now
}

// markRecovering ends the suspicion of sf, and starts its hold-down.
func (c *Conn) markRecovering(sf *subflow, now time.Time) {
	s := sf.slot
	holdDown := max(falseAlarmHoldDown, holdDownRoundTrips*s.roundTrip)
	lasted := now.Sub(sf.suspicion.since)
	if lasted < falseAlarmFactor*sf.suspicion.ackTimeout {
		sf.meter.recordSilence(sf.suspicion.ackTimeout, now) // which lengthens the next timeout
		// After a busy spell the ack timeout can be so long that real outages come here too.
		if s.err != errLinkDown && lasted < max(redialAfter, redialRoundTrips*s.roundTrip) {
			s.FalseAlarms++
		}
	} else {
		s.recordFault(now)
		holdDown = s.holdDown()
	}
	if until := now.Add(holdDown); until.After(s.holdDownUntil) {
		s.holdDownUntil = until
	}
	s.err = nil
	sf.health = healthRecovering
	c.updateMembership(sf)
	sf.meter.busySince = now
	c.updateActive()
	c.tickSoon()
}

func (s *slot) recordFault(now time.Time) {
	s.faults = s.recentFaults(now) + 1
	s.lastFault = now
}

// recentFaults returns the number of faults in a row, or zero if the last is long past.
func (s *slot) recentFaults(now time.Time) int {
	if now.Sub(s.lastFault) > faultMemory {
		return 0
	}
	return s.faults
}

// holdDown returns how long the slot's subflow has to work before it is preferred again.
func (s *slot) holdDown() time.Duration {
	doublings := min(max(s.faults-1, 0), 8)
	first := max(firstHoldDown, holdDownRoundTrips*s.roundTrip)
	return min(first<<doublings, maxHoldDown)
}

// suspectAndTellPeer stops using sf, and has the peer do the same.
func (c *Conn) suspectAndTellPeer(sf *subflow, why error) {
	if !sf.suspect() && c.started {
		c.tellPeerOfDoubt(sf)
		c.markSuspect(sf, why)
	}
}

// tellPeerOfDoubt has every other subflow that works tell the peer to stop using doubted.
func (c *Conn) tellPeerOfDoubt(doubted *subflow) {
	for sf := range c.subflows {
		if sf != doubted && !sf.suspect() && c.started {
			sf.doubts |= 1 << doubted.slot.index
			c.probe(sf)
		}
	}
}

// markSuspect stops using sf until it has acknowledged a probe.
func (c *Conn) markSuspect(sf *subflow, why error) {
	if sf.suspect() {
		return
	}
	now := time.Now()
	c.beginSuspicion(sf, why, now)
	c.probe(sf)
	c.updateMembership(sf)
	sf.slot.path.recordSuspect(sf.slot.roundTrip, now)
	c.updateActive()
	c.tickSoon()
}

// beginSuspicion makes sf suspect until a later frame is acknowledged.
func (c *Conn) beginSuspicion(sf *subflow, why error, now time.Time) {
	c.adoptPathEvidence(now)
	sf.suspicion = suspicion{
		since: now, probePos: sf.written + 1,
		ackTimeout: c.ackTimeout(sf, 0, now), usualSilence: sf.meter.longestSilence(now),
	}
	sf.suspicion.overdueAt = now
	if sf.awaitingAck() {
		sf.suspicion.overdueAt = instant.Earlier(now, sf.silentSince.Add(sf.suspicion.ackTimeout))
	}
	sf.health = healthSuspect
	sf.slot.err = why
	sf.slot.Suspicions++
	c.queueRetransmit(sf)
}

// dropSubflow removes sf from its slot, and aborts its stream.
func (c *Conn) dropSubflow(sf *subflow, why error) {
	s := sf.slot
	now := time.Now()
	c.adoptPathEvidence(now)
	s.subflow = nil
	c.updateMembership(sf)
	s.err = why
	s.end = pathEnd{lostAt: now, cause: why}
	s.recordFault(now)
	c.workers.Go(sf.stream.Abort)
	c.queueRetransmit(sf)
	if why != errReplaced && !sf.suspect() {
		s.path.recordSuspect(s.roundTrip, now)
	}
	// The peer watches the path too, so a crowd of idle connections need not tell it.
	idleInCrowd := sf.untested() || (!sf.awaitingAck() && s.path.crowded())
	// The listener ends the old subflow when a new one joins. A doubt would then apply to the new one.
	replaced := why == errReplaced || s.redial.running
	if !replaced && !idleInCrowd {
		c.tellPeerOfDoubt(sf)
	}
	// If no data can be lost, a peer that disconnects its last subflow has gone for good.
	noDataAtRisk := !c.started || c.closing.peer == peerCloseAcked
	if !c.hasSubflow() && noDataAtRisk && errors.Is(why, verbs.ErrDisconnected) {
		c.fail(why)
	}
	c.updateActive()
}

// updateActive chooses the active subflow, redials the slots that need it, and
// reports the changes of state.
func (c *Conn) updateActive() {
	if c.err != nil {
		return
	}
	best := c.bestSubflow()
	if c.source != nil && (c.source.lost() || c.source.suspect()) {
		c.source = nil
	}
	lostLastPath := best == nil && c.active != nil
	c.active = best
	if lostLastPath {
		c.tickSoon() // no path watches for the connection now
	}
	for i := range c.slots {
		c.redialIfNeeded(&c.slots[i], lostLastPath)
	}
	changed := c.reportChanges()
	if changed {
		c.wake()
	}
	c.failIfPeerGone()
}

// bestSubflow returns the first good subflow, or else a recovering one, or else nil.
func (c *Conn) bestSubflow() *subflow {
	var recovering *subflow
	for sf := range c.subflows {
		if sf.health == healthGood {
			return sf
		}
		// Nothing is gained by moving from one recovering subflow to another.
		if sf.recovering() && (recovering == nil || sf == c.active) {
			recovering = sf
		}
	}
	return recovering
}
