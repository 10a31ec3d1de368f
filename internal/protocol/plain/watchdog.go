package plain

import (
	"fmt"
	"math"
	"time"
)

// minUnanswered is how many retransmissions or probes in a row a lost peer has missed.
// TCP spaces them by the round trip, so a distant peer gets more time. A peer that has
// stopped reading answers each probe, however rare they have become.
const minUnanswered = 3

// A watchdog ends a connection whose peer falls silent while output is waiting.
type watchdog struct {
	timer *time.Timer // nil on a system that has no watchdog
	// Conn.writing guards these. The check may read started without it.
	running bool
	started time.Time
	// directWrites counts the writes that are in progress without Conn.writing.
	directWrites int
}

func (w *watchdog) stop() {
	if w.timer != nil {
		w.timer.Stop()
	}
}

// checkInterval is how often the watchdog asks TCP.
func (c *Conn) checkInterval() time.Duration { return min(c.settings.timeout/10, time.Second) }

// initWatchdog schedules the first check.
func (c *Conn) initWatchdog() {
	if hasTCPState {
		// The check uses the timer, so that is stored before it can fire.
		c.watchdog.timer = time.AfterFunc(math.MaxInt64, c.checkPeer)
		c.startWatchdogLocked()
	}
}

func (c *Conn) startWatchdogLocked() {
	w := &c.watchdog
	if w.running || !hasTCPState {
		return
	}
	w.running = true
	w.started = time.Now()
	w.timer.Reset(c.checkInterval())
}

// beginDirectWrite is for a write that may wait for something other than the peer, and
// so cannot hold Conn.writing. It keeps the watchdog running until endDirectWrite.
func (c *Conn) beginDirectWrite() error {
	c.writing.Lock()
	defer c.writing.Unlock()
	err := c.beginWriteLocked()
	if err == nil {
		c.watchdog.directWrites++
	}
	return err
}

func (c *Conn) endDirectWrite() {
	c.writing.Lock()
	defer c.writing.Unlock()
	c.watchdog.directWrites--
}

// checkPeer is the timer's function.
func (c *Conn) checkPeer() {
	w := &c.watchdog
	c.ensureProbes()
	// No write may come between finding that no output is waiting, and stopping.
	noWrite := c.writing.TryLock()
	if noWrite {
		defer c.writing.Unlock()
	}
	state, err := c.tcpState()
	switch {
	case err != nil || state.disconnected:
		return // for good, since running stays set
	case noWrite && state.unacked == 0 && w.directWrites == 0:
		w.running = false
		return
	case c.isDead(state):
		c.giveUp(state.silence)
		return
	case state.unanswered > 0:
		_ = c.rawSocket().Control(retransmitSooner)
	}
	w.timer.Reset(c.checkInterval())
}

// isDead reports whether the failure timeout would pass in silence before the next check.
func (c *Conn) isDead(state tcpState) bool {
	silence := state.silence
	if probeAfter := c.settings.keepalive(); probeAfter <= 0 || probeAfter > c.settings.timeout/2 {
		// The peer may have had no reason to speak before the write.
		silence = min(silence, time.Since(c.watchdog.started))
	}
	return state.unanswered >= minUnanswered && silence >= c.settings.timeout-c.checkInterval()
}

// giveUp makes all calls fail, except that what has arrived can still be read.
func (c *Conn) giveUp(silence time.Duration) {
	c.markLost(fmt.Sprintf("no acknowledgement for %v", silence.Round(100*time.Millisecond)))
	c.interruptCalls()
	// These fail only if the connection has ended anyway. Close is to send a reset, so that
	// a peer which comes back does not take part of the data for all of it.
	_ = c.socket.SetLinger(0)
	_ = c.CloseRead()
}
