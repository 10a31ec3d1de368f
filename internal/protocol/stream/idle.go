package stream

import "time"

// An idleCheck is the part of a Conn that notices when traffic stops. After one
// check without much traffic, the stream counts as paused in its budget. After an
// idle period, which is checksPerIdlePeriod checks, its grown memory is freed. The
// timer runs for as long as there is either to do.
type idleCheck struct {
	timer checkTimer
	// checks is how many checks of the idle period will have passed when the timer fires.
	checks int
	// atCheck and atPeriod are the counters at the last check, and when the idle
	// period began.
	atCheck, atPeriod traffic
}

// traffic counts a stream's bytes.
type traffic struct{ received, read, sent int64 }

func (c *Conn) traffic() traffic {
	received := c.stats.BytesReceived
	return traffic{received: received, read: received - int64(c.in.window.unread), sent: c.out.written()}
}

// scheduleIdleCheck starts the timer, if it has work and is not running.
func (c *Conn) scheduleIdleCheck() {
	if !c.idle.timer.pending && c.needsIdleCheck() {
		c.idle.checks = 0
		c.idle.atPeriod = c.traffic()
		c.startIdleTimer()
	}
}

func (c *Conn) needsIdleCheck() bool {
	if c.err != nil {
		return false
	}
	bounce := &c.out.bounce
	return c.account.active || c.in.window.grown() || bounce.grown != nil || len(bounce.retired) > 0 ||
		c.in.window.needsUnpinning()
}

func (c *Conn) startIdleTimer() {
	checks := 1
	if !c.account.active {
		checks = checksPerIdlePeriod - c.idle.checks // there is no pause left to notice
	}
	c.idle.checks += checks
	c.idle.atCheck = c.traffic()
	interval := max(idlePeriod/checksPerIdlePeriod, pauseRoundTrips*c.roundTrip.current())
	c.idle.timer.start(interval*time.Duration(checks), c, (*Conn).checkIdle)
}

func (c *Conn) checkIdle() {
	now := c.traffic()
	moved := now.read - c.idle.atCheck.read + now.sent - c.idle.atCheck.sent
	if moved <= max(c.account.held, baseWindow)/pausedFraction {
		c.account.setActive(false)
	}
	if c.idle.checks == checksPerIdlePeriod {
		c.freeIdleMemory(now)
		c.idle.checks = 0
		c.idle.atPeriod = now
	}
	if c.needsIdleCheck() {
		c.startIdleTimer()
	}
}

// freeIdleMemory frees the grown memory of each direction that has carried no more
// in the idle period than its base memory holds.
func (c *Conn) freeIdleMemory(now traffic) {
	in, out := &c.in, &c.out
	before := c.idle.atPeriod
	if now.received-before.received <= baseWindow && in.window.grown() {
		c.shrinkWindow()
	}
	if now.read-before.read <= baseWindow && in.window.needsUnpinning() && !in.windowInUse {
		in.window.unpin()
	}
	// A writer that waits for the peer to read has no use for its bounce buffer.
	sending := out.held.buf != nil || (out.turn.Taken() && len(out.targets) > 0)
	if now.sent-before.sent <= baseBounce && !sending && out.bounce.grown != nil {
		out.bounce.shrink(&out.queue)
	}
	// Retired memory waits for a completion, and the last requests may not have
	// asked for one. A proof does.
	if len(out.bounce.retired) > 0 && !out.proofs.asked() {
		c.requestProof(time.Now())
	}
}

// shrinkWindow returns to the base window. The chunks that are already announced
// can be freed only once the peer will no longer write to them.
func (c *Conn) shrinkWindow() {
	in := &c.in
	in.window.use(&in.window.base)
	switch {
	case c.closing.peerDoneWriting():
		in.window.dropUnfilled()
	case c.peer.Extended() && !in.reclaiming:
		in.reclaiming = true
		c.out.controls.add(controlReclaim)
	}
}
