package stream

// An idleCheck is the part of a Conn that frees grown memory when traffic stops.
// Its timer runs for as long as the stream holds a share of the budget.
type idleCheck struct {
	timer  checkTimer
	before Stats // the counters when the timer started
}

// scheduleIdleCheck starts the timer, if the stream shares the budget and the
// timer is not running.
func (c *Conn) scheduleIdleCheck() {
	if c.account.holding && !c.idle.timer.pending && c.err == nil {
		c.idle.before = c.stats
		c.idle.timer.start(idlePeriod, c, (*Conn).checkIdle)
	}
}

// checkIdle frees the grown memory of each direction that has been idle.
func (c *Conn) checkIdle() {
	var idleThreshold int64
	if c.events.observer != nil {
		idleThreshold = baseWindow // package multipath sends keepalives on an idle stream
	}
	in, out := &c.in, &c.out
	receiveIdle := c.stats.BytesReceived-c.idle.before.BytesReceived <= idleThreshold
	sendIdle := c.stats.BytesSent-c.idle.before.BytesSent <= idleThreshold && !out.turn.Taken()
	if receiveIdle && in.window.grown() {
		c.shrinkWindow()
	}
	if sendIdle && out.bounce.grown != nil {
		out.bounce.shrink(&out.queue)
	}
	// Retired memory waits for a completion, and the last requests may not have
	// asked for one. A proof does.
	if len(out.bounce.retired) > 0 {
		out.proof.state = proofWanted
	}
	if receiveIdle && sendIdle {
		c.account.leave()
	}
	c.scheduleIdleCheck()
}

// shrinkWindow returns to the base window. The chunks that are already announced
// can be freed only once the peer will no longer write to them.
func (c *Conn) shrinkWindow() {
	in := &c.in
	in.window.use(&in.window.base)
	switch {
	case c.closing.peerDoneWriting():
		in.window.dropUnfilled()
	case c.peer.Extended() && in.announce != announceReclaiming:
		in.announce = announceReclaiming
		c.out.controls.add(controlReclaim)
	}
}
