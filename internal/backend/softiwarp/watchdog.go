package softiwarp

import (
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A watchdog ends a connection whose peer has been silent for too long. tx.mu
// guards it, and is held by the callers of the functions in this file.
type watchdog struct {
	timeouts
	timer *time.Timer
	// paused means that nothing is in flight and that the watchdog does no
	// probing, so the timer stays off until the next write.
	paused bool
	// busySince is when something was last sent with nothing in flight before it.
	busySince time.Time
	// due is when the timer should fire.
	due time.Time
	// lastWritten is what sender.written was when the timer last fired.
	lastWritten uint64
}

// afterFunc is like time.AfterFunc, but f runs under tx.mu, and does not run if
// the connection has ended.
func (q *qp) afterFunc(d time.Duration, f func()) *time.Timer {
	return time.AfterFunc(d, func() {
		q.tx.mu.Lock()
		defer q.tx.mu.Unlock()
		if !q.tx.stopped() {
			f()
		}
	})
}

// stopTimers stops all of the queue pair's timers for good.
func (q *qp) stopTimers() {
	q.watchdog.paused = false // so that a last write does not resume it
	for _, t := range [...]*time.Timer{q.watchdog.timer, q.startupTimer, q.acks.timer} {
		if t != nil {
			t.Stop()
		}
	}
}

func (q *qp) startWatchdog() {
	w := &q.watchdog
	switch {
	case w.probesByWrite():
		w.due = time.Now().Add(w.keepalive / 2)
		w.timer = q.afterFunc(w.keepalive/2, q.checkPeer)
	case w.useTCPInfo:
		w.paused = true
	}
}

// resumeWatchdog starts a paused watchdog after a write.
func (q *qp) resumeWatchdog() {
	w := &q.watchdog
	w.paused = false
	w.busySince = time.Now()
	if w.timer == nil {
		w.timer = q.afterFunc(w.margin(), q.checkPeer)
	}
	w.checkAfter(w.margin())
}

// checkAfter schedules the next call of checkPeer.
func (w *watchdog) checkAfter(d time.Duration) {
	w.due = time.Now().Add(d)
	w.timer.Reset(d)
}

// checkPeer probes a silent peer, and ends the connection if the peer has not
// answered in time.
func (q *qp) checkPeer() {
	w := &q.watchdog
	if !w.useTCPInfo {
		q.probeIfIdle()
		return
	}
	info, err := q.sock.tcpInfo()
	silence, inFlight := info.silence, info.inFlight
	if err != nil {
		q.stop(socketError(err))
		return
	}
	switch {
	case !inFlight && !w.probesByWrite():
		w.paused = true
		return
	case !inFlight && silence < w.keepalive:
		w.checkAfter(w.keepalive - silence)
		return
	case !inFlight:
		w.busySince = time.Now()
		q.sendProbe()
	case time.Since(w.due) > w.limit/4:
		// The timer is very late, so this process was not running for a while.
		w.busySince = time.Now()
	}
	left := w.timeLeft(silence)
	if left <= 0 {
		q.stop(fmt.Errorf("%w: no acknowledgement for %v", verbs.ErrPeerLost, silence))
		return
	}
	if w.probesByWrite() {
		left = min(left, w.keepalive)
	}
	w.checkAfter(min(left, w.limit/4))
}

// timeLeft returns how much longer a peer that owes an ack may stay silent.
func (w *watchdog) timeLeft(silence time.Duration) time.Duration {
	limit := w.limit - w.margin()
	left := limit - silence
	switch {
	case w.keepalive == 0:
		// Without keepalives, the peer had nothing to answer before the write.
		return max(left, limit-time.Since(w.busySince))
	case w.probesByWrite():
		// If this process was late with its probe, the peer still gets its full time.
		return max(left, limit-w.keepalive-time.Since(w.busySince))
	}
	return left
}

// probeIfIdle is the check for systems where TCP cannot be asked about the peer.
// Only TCP's retransmission limit detects a dead peer there, and that runs only
// while data is in flight.
func (q *qp) probeIfIdle() {
	w := &q.watchdog
	if w.lastWritten == q.tx.written {
		q.sendProbe()
	}
	w.lastWritten = q.tx.written
	w.timer.Reset(w.keepalive / 2)
}

// sendProbe sends an empty Write, which the peer's TCP has to acknowledge.
func (q *qp) sendProbe() {
	q.tx.probeDue = true
	q.transmit()
}
