package softiwarp

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs/liveness"
)

// A watchdog ends a connection whose peer has been silent for too long, by the rules of
// package liveness. tx.mu guards it, and is held by the callers of the functions in this
// file.
type watchdog struct {
	timeouts
	watch liveness.Watch
	timer *time.Timer
	// member is nil until the connection first joins a path.
	member *pathMember
	// paused means that nothing is in flight and that the watchdog does no probing, so
	// the timer stays off until the next write or until the path wakes it.
	paused bool
	// tcpLimit is how long TCP goes without an answer before it gives up by itself.
	tcpLimit time.Duration

	// busySince is when something was last sent with nothing in flight before it.
	busySince time.Time
	// inputAt is a time at or after which input was read.
	inputAt time.Time
	// stuckSince is about when TCP began to resend the bytes that it is resending, or zero.
	stuckSince time.Time
	previous   checkState
}

// A checkState is what the watchdog saw at one check.
type checkState struct {
	at                time.Time
	written, received uint64
	tcp               tcpInfo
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
	for _, t := range [...]*time.Timer{q.watchdog.timer, q.startupTimer, q.acks.timer, q.peer.heartbeatTimer} {
		if t != nil {
			t.Stop()
		}
	}
}

// startWatchdog schedules the first check. A connection that ends before then never
// joins a path, which keeps short connections cheap.
func (q *qp) startWatchdog(t timeouts) {
	now := time.Now()
	q.watchdog = watchdog{
		timeouts:  t,
		watch:     liveness.Watch{Limit: t.limit},
		tcpLimit:  t.openingLimit(),
		busySince: now,
		inputAt:   now,
		previous:  checkState{at: now},
	}
	w := &q.watchdog
	first := w.watch.Margin()
	if w.probesByWrite() {
		first = min(first, w.keepalive/2)
	}
	w.timer = q.afterFunc(w.watch.Schedule(now, first), q.checkPeer)
}

// resumeWatchdog starts a paused watchdog after a write.
func (q *qp) resumeWatchdog() {
	w := &q.watchdog
	w.busySince = time.Now()
	w.checkAfter(w.busySince, w.watch.Margin())
}

// checkAfter schedules the next call of checkPeer.
func (w *watchdog) checkAfter(now time.Time, d time.Duration) {
	w.paused = false
	w.timer.Reset(w.watch.Schedule(now, d))
}

// checkPeer probes a silent peer, and ends the connection if the peer has not
// answered in time.
func (q *qp) checkPeer() {
	w := &q.watchdog
	if !w.useTCPInfo && !q.expectsHeartbeats() {
		q.probeIfIdle()
		return
	}
	s := checkState{at: time.Now(), written: q.tx.written, received: q.received.Load()}
	if w.useTCPInfo {
		var err error
		s.tcp, err = q.sock.tcpInfo()
		if err != nil {
			q.stop(socketError(err))
			return
		}
	}
	q.joinPath()
	probe := w.probesByWrite() && !q.expectsHeartbeats() && !s.tcp.inFlight && s.tcp.silence >= w.keepalive
	if probe {
		w.busySince = s.at
	}
	if s.tcp.lostMuchSince(w.previous.tcp) {
		liveness.ReportCongestion(q.info.Remote.Addr(), s.at.Add(-s.tcp.silence))
	}
	left, err := w.watch.Check(s.at, q.gatherEvidence(s))
	if err != nil {
		q.stop(err)
		return
	}
	w.previous = s
	q.scheduleCheck(s, left)
	if probe {
		q.sendProbe()
	}
}

// gatherEvidence returns what the connection knows of its peer, given its state s.
func (q *qp) gatherEvidence(s checkState) liveness.Evidence {
	w := &q.watchdog
	if s.received != w.previous.received {
		w.inputAt = w.previous.at
	}
	if !s.tcp.resending || s.tcp.bytesAcked != w.previous.tcp.bytesAcked {
		w.stuckSince = time.Time{}
	}
	if s.tcp.resending && w.stuckSince.IsZero() {
		w.stuckSince = s.at.Add(-min(s.at.Sub(w.previous.at), s.at.Sub(w.busySince)))
	}

	var e liveness.Evidence
	e.Heard = s.at.Add(-s.tcp.silence)
	switch {
	case q.expectsHeartbeats():
		e.Heard = w.inputAt // TCP's acks are the proxy's
	case w.keepalive == 0 && !s.tcp.inFlight:
		e.Asked = s.at
	case w.keepalive == 0:
		e.Asked = w.busySince // the peer had nothing to answer before the write
	case w.probesByWrite():
		e.Asked = w.busySince.Add(-w.keepalive) // in case this process was late with its probe
	}
	e.Progressed = e.Heard
	if !w.stuckSince.IsZero() && w.stuckSince.Before(e.Heard) {
		e.Progressed = w.stuckSince
	}
	// TCP may not ask the peer anything for a long time: because it is pacing, or because
	// its backoff has grown while other connections kept this one alive. The peer's own
	// keepalives then show that it is alive, but TCP only counts those.
	outlivedLimit := s.tcp.silence > w.limit && w.previous.tcp.silence > w.limit/2
	notAsking := s.tcp.pacing || outlivedLimit
	segmentArrived := s.tcp.segmentsIn != w.previous.tcp.segmentsIn
	if notAsking && segmentArrived && !q.expectsHeartbeats() && w.previous.at.After(e.Heard) {
		e.Heard = w.previous.at
	}
	// Until the hello that was promised arrives, the connection does not know its path.
	if q.negotiated.answersNotices && q.peer.version == 0 {
		if heard := liveness.HeardInCongestion(q.info.Remote.Addr(), w.limit); heard.After(e.Heard) {
			e.Heard = heard
		}
	}
	return e
}

// scheduleCheck sets the timer, or pauses it if TCP or another connection can do the
// watching. left is the time that the connection has left.
func (q *qp) scheduleCheck(s checkState, left time.Duration) {
	w := &q.watchdog
	period := min(left, w.limit/8)
	if s.tcp.backingOff {
		q.sock.limitBackoff(w.maxBackoff(s.tcp.roundTrip))
	}
	switch {
	case q.expectsHeartbeats(), s.tcp.inFlight, w.keepaliveOverdue(s.tcp.silence):
		q.setTCPLimit(w.watchedLimit())
		w.checkAfter(s.at, period)
		return
	case w.probesByWrite():
		q.setTCPLimit(w.watchedLimit())
		untilProbe := w.keepalive - s.tcp.silence
		if untilProbe <= 0 {
			untilProbe = min(period, w.keepalive) // one is being sent
		}
		w.checkAfter(s.at, min(left, untilProbe))
		return
	}
	duty := liveness.Alone
	if w.keepalive > 0 {
		duty = w.watch.Duty()
	}
	switch duty {
	case liveness.Alone:
		q.setTCPLimit(w.retransmit)
	case liveness.Covered:
		q.setTCPLimit(liveness.StallLimit(w.retransmit))
	case liveness.Watching:
		q.setTCPLimit(liveness.StallLimit(w.retransmit))
		w.checkAfter(s.at, left)
	}
	w.paused = true // also if the timer is set, because a write needs an earlier check
}

// setTCPLimit changes how long TCP goes without an answer before it gives up.
func (q *qp) setTCPLimit(limit time.Duration) {
	w := &q.watchdog
	if w.useTCPInfo && w.tcpLimit != limit {
		w.tcpLimit = limit
		q.sock.setLimit(limit)
	}
}

// probeIfIdle is the check for systems where TCP cannot be asked about the peer.
// Only TCP's retransmission limit detects a dead peer there, and that runs only
// while data is in flight.
func (q *qp) probeIfIdle() {
	w := &q.watchdog
	if !w.probesByWrite() {
		return
	}
	if w.previous.written == q.tx.written {
		q.sendProbe()
	}
	w.previous.written = q.tx.written
	w.timer.Reset(w.keepalive / 2)
}

// sendProbe sends an empty Write, which the peer's TCP has to acknowledge.
func (q *qp) sendProbe() {
	q.tx.probeDue = true
	q.transmit()
}
