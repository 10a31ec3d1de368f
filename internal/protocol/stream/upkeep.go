package stream

import "time"

// An alarm looks at an open stream later.
type alarm struct {
	timer   *time.Timer
	pending bool
}

// set has ring called after d, with c locked. ring is the same on every call.
func (a *alarm) set(d time.Duration, c *Conn, ring func(*Conn)) {
	a.pending = true
	if a.timer != nil {
		a.timer.Reset(d)
		return
	}
	a.timer = time.AfterFunc(d, func() {
		c.driver.Lock()
		defer c.driver.Unlock()
		if a.pending = false; c.err == nil && !c.closed {
			ring(c)
			c.update()
		}
	})
}

func (a *alarm) stop() {
	if a.timer != nil {
		a.timer.Stop()
	}
}

// watchNeglect keeps the promise that a peer can write absorb bytes before any
// is read. The extra copy that this takes is spared a reader who is merely slow.
func (c *Conn) watchNeglect() {
	switch {
	case !c.window.cramped() || c.err != nil:
	case c.absorbing && !c.lent:
		c.window.spillFull()
	case !c.neglect.pending && !c.reader.Taken():
		c.neglected = true
		c.neglect.set(neglectPeriod, c, (*Conn).checkNeglect)
	}
}

func (c *Conn) checkNeglect() {
	c.absorbing = c.neglected
	c.watchNeglect()
}

// watchIdle makes sure that memory taken from the budget is looked at again.
func (c *Conn) watchIdle() {
	if c.account.holding && !c.idle.pending && c.err == nil {
		c.idleStats = c.stats
		c.idle.set(idlePeriod, c, (*Conn).checkIdle)
	}
}

// checkIdle gives back the memory of a direction that has fallen quiet.
func (c *Conn) checkIdle() {
	var murmur int64
	if c.owner.observer != nil {
		murmur = baseWindow // an owner never stops checking the path
	}
	quietIn := c.stats.BytesReceived-c.idleStats.BytesReceived <= murmur
	quietOut := c.stats.BytesSent-c.idleStats.BytesSent <= murmur && !c.writer.Taken()
	if quietIn && c.window.grown() {
		c.window.use(&c.window.base)
		switch {
		case c.peerDone:
			c.window.retract()
		case c.peer.Extended() && !c.reclaiming:
			c.reclaiming = true
			c.controls.add(controlReclaim)
		}
	}
	if quietOut && c.stage.grown != nil {
		c.stage.shrink(&c.sends)
	}
	// The last requests may be unsignalled.
	if len(c.stage.retired) > 0 {
		c.flush.wanted = true
	}
	if quietIn && quietOut {
		c.account.leave()
	}
	c.watchIdle()
}
