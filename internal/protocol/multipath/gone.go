package multipath

import (
	"errors"
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// This file ends a connection before the failure timeout, if the peer's host says that
// the peer has gone.
//
// A reset does not say that, because a firewall or a proxy can reset a path whose ends both
// live. Nor does a refused dial, because a closed listener's connections go on. So the dialer
// needs both, on every path. The listener cannot dial. It needs a reset of every path, and then
// waits for the join that a live dialer would send. A transport whose host sends no reset
// may report that the peer's port is closed, which counts as both.

const (
	// rejoinWait is how long a live dialer may take to notice a reset and to send a join,
	// apart from the rejoinRoundTrips.
	rejoinWait       = time.Second
	rejoinRoundTrips = 4
	// rebindWait is how long a live listener may take to bind a device that has returned.
	rebindWait = 3 * time.Second
)

var errPortClosed = fmt.Errorf("%w without closing the stream: its host says that its port is closed",
	verbs.ErrPeerLost)

// A pathEnd says how a slot lost its last subflow, and how dials have fared since.
type pathEnd struct {
	lostAt time.Time
	cause  error
	// refusedSince is when the listener's host began to refuse every dial, or zero.
	refusedSince time.Time
	// refusedAlone means that it has refused one since any path last worked.
	refusedAlone bool
}

// An outage is a time in which no path works.
type outage struct {
	since time.Time // zero while a path works
	// goneTimer runs while the peer seems to have gone, but could still prove otherwise.
	goneTimer *time.Timer
}

// rejoinTime returns how long it may take from a reset to the answer to a dial.
func (c *Conn) rejoinTime() time.Duration {
	roundTrips := rejoinRoundTrips * c.roundTrip()
	return c.limitWait(rejoinWait+roundTrips, 4, roundTrips)
}

// recordFailedDial notes whether a dial of s was refused. It may end the connection.
func (c *Conn) recordFailedDial(s *slot, err error) {
	end := &s.end
	end.refusedAlone = errors.Is(err, verbs.ErrNoListener) || stream.Refused(err) == stream.ErrJoin
	switch {
	case !end.refusedAlone:
		end.refusedSince = time.Time{}
	case end.refusedSince.IsZero():
		end.refusedSince = time.Now()
	}
	c.failIfPeerGone()
}

// recordJoin notes that the dialer lives, since it has asked to replace a path. Its joins
// take turns, so its other connections wait longer for theirs.
func (c *Conn) recordJoin() {
	if !c.started {
		return
	}
	for i := range c.slots {
		if remote := c.slots[i].info.Remote; remote.IsValid() {
			c.table.rejoins.Put(remote.Addr(), struct{}{})
		}
	}
}

// joinMayCome reports whether the dialer is replacing paths, of this connection or of others.
func (c *Conn) joinMayCome() bool {
	if c.table == nil {
		return false
	}
	for i := range c.slots {
		s := &c.slots[i]
		_, lately := c.table.rejoins.Get(s.info.Remote.Addr(), c.rejoinTime())
		if lately || (s.lastJoin != nil && s.lastJoin.ctx.Err() == nil) {
			return true
		}
	}
	return false
}

// failIfPeerGone ends the connection if the peer has gone, or starts the wait that will show it.
func (c *Conn) failIfPeerGone() {
	o := &c.outage
	if c.active != nil || !c.started {
		o.since = time.Time{}
		o.stopGoneTimer()
		for i := range c.slots {
			c.slots[i].end.refusedAlone = false
		}
		return
	}
	if o.since.IsZero() {
		o.since = time.Now()
	}
	certain, gone := c.peerGone()
	switch {
	case gone == nil:
		o.stopGoneTimer()
	case certain:
		c.fail(gone)
	case o.goneTimer == nil:
		// The longer the outage has lasted, the further a live dialer has backed off.
		c.startGoneTimer(c.rejoinTime() + time.Since(o.since))
	}
}

func (o *outage) stopGoneTimer() {
	if o.goneTimer != nil {
		o.goneTimer.Stop()
		o.goneTimer = nil
	}
}

// startGoneTimer ends the connection after wait, unless the peer shows that it lives.
func (c *Conn) startGoneTimer(wait time.Duration) {
	due := time.Now().Add(wait)
	var timer *time.Timer
	timer = time.AfterFunc(wait, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.outage.goneTimer != timer {
			return
		}
		c.outage.goneTimer = nil
		_, gone := c.peerGone()
		switch {
		case gone == nil:
		case time.Since(due) > maxLateness, c.joinMayCome():
			c.startGoneTimer(c.rejoinTime()) // if this process did not run, a join may be waiting for it
		default:
			c.fail(gone)
		}
	})
	c.outage.goneTimer = timer
}

// peerGone returns the connection's error, if every path says that the peer has gone.
// Unless that is certain, a path could still join.
func (c *Conn) peerGone() (certain bool, gone error) {
	certain = c.table == nil || c.table.joinsEnded.Load()
	for i := range c.slots {
		s := &c.slots[i]
		report := c.reportOfEnd(s)
		switch {
		case report != nil && gone == nil:
			gone = report
		case report != nil:
		case s.subflow == nil && time.Since(s.end.lostAt) >= c.config.Timeout:
			certain = false // a path that has long been down does not hold the connection up
		default:
			return false, nil
		}
	}
	return certain, gone
}

// reportOfEnd returns what the peer's host has said of the peer's end on the path s, or nil.
func (c *Conn) reportOfEnd(s *slot) error {
	if s.subflow != nil {
		if s.subflow.stream.PortClosed() {
			return errPortClosed
		}
		return nil
	}
	end := &s.end
	// A killed process can lose its memory before its queue pairs.
	reset := errors.Is(end.cause, verbs.ErrPeerLost) &&
		(errors.Is(end.cause, verbs.ErrDisconnected) || errors.Is(end.cause, verbs.ErrAccess))
	switch {
	case c.table == nil && !c.refusedForGood(end):
		return nil
	case reset:
		return end.cause
	case c.table == nil:
		return fmt.Errorf("%w: its host refuses to connect", verbs.ErrPeerLost)
	}
	return nil
}

// refusedForGood reports whether the refusals of a path mean that the listener has gone. One
// that comes after an outage has to last, because a listener whose device has just returned
// needs a moment to bind it again.
func (c *Conn) refusedForGood(end *pathEnd) bool {
	prompt := end.refusedSince.Sub(end.lostAt) < c.rejoinTime()
	return end.refusedAlone && (prompt || time.Since(end.refusedSince) >= c.capToTimeoutFraction(rebindWait, 4))
}
