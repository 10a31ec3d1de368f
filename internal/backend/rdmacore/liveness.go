//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// checkLiveness runs on the watchdog's timer. It probes the peer or fails the
// queue pair, as the watchdog decides.
func (q *queuePair) checkLiveness() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.pollMu.Lock()
	defer q.pollMu.Unlock()
	// The peer's answer may be in the completion queue, if the owner is not polling.
	for q.pollBatchLocked() {
	}
	q.sendMu.Lock()
	defer q.sendMu.Unlock()
	if q.failed() {
		return
	}
	probe, dead, next := q.watchdog.check(time.Now(), q.takeActivityLocked())
	if dead {
		q.fail(noAnswerError(verbs.ErrPeerLost, q.options.Timeout()))
		return
	}
	if probe {
		q.sendProbeLocked(q.bestProofLocked())
	}
	q.watchdogTimer.Reset(next)
}

// takeActivityLocked returns what has happened since it was last called. It needs
// q.pollMu and q.sendMu.
func (q *queuePair) takeActivityLocked() activity {
	retired := q.sends.retired.Load()
	a := activity{peerAlive: q.peerAlive, progressed: retired > q.lastRetired, probing: q.probe != noProbe}
	limit := q.sends.posted.Load()
	if a.probing {
		// Requests behind the probe do not count. When iWARP completes them, they
		// have only reached a socket.
		limit = q.probePosition
		a.progressed = a.progressed && q.lastRetired < limit
	}
	q.peerAlive = false
	q.lastRetired = retired

	backlog := q.sends.backlogBefore(limit)
	a.completionDue, a.bytes = backlog.signaled, backlog.bytes
	// Only the device can tell a dead receiver from one that is not ready.
	mayAwaitReceiver := !q.dev.iwarp && backlog.needsReceive
	a.suspended = mayAwaitReceiver || q.holding.Load()
	return a
}

// sendProbeLocked asks the peer for a sign of life. Even a probe that has no
// answer draws a reset from a peer that has restarted. It needs q.pollMu and q.sendMu.
func (q *queuePair) sendProbeLocked(p *proof) {
	if q.probe != noProbe || q.holding.Load() || q.failed() {
		return
	}
	q.probe = probeNeedsCompletion
	if p.needsTCPAck {
		q.probe = probeNeedsTCPAck
	}
	q.probePosition = q.postInternalLocked(tagProbe, p)
}
