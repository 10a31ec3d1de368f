//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs/liveness"
)

// paths holds the evidence that the process's connections share.
var paths liveness.Table[pathKey]

// A pathKey is the same for connections that reach the same host in the same way.
type pathKey struct {
	dev           *device
	local, remote netip.Addr
	flowLabel     uint32
}

// A pathMember implements liveness.Member. It has nothing to do, because every
// connection's timer runs all the time and reports what it has heard.
type pathMember struct{}

func (pathMember) LastHeard() time.Time { return time.Time{} }
func (pathMember) Wake()                {}

// checkLiveness runs on the watchdog's timer. It probes the peer or fails the
// queue pair, as the watchdog decides.
func (q *queuePair) checkLiveness() {
	q.refreshTransport()
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.failed() {
		return
	}
	if w := &q.watchdog.watch; !w.Joined() {
		paths.Join(pathKey{q.dev, q.info.Local.Addr(), q.info.Remote.Addr(), q.info.Path.FlowLabel}, w, pathMember{})
	}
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
	a := q.takeActivityLocked()
	a.transport = q.query.latest
	probe, next, err := q.watchdog.check(time.Now(), a)
	if err != nil {
		q.fail(err)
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
	posted := q.sends.posted.Load()
	limit := posted
	if a.probing {
		// Requests behind the probe do not count. When iWARP completes them, they
		// have only reached a socket.
		limit = q.probePosition
		a.progressed = a.progressed && q.lastRetired < limit
	}
	q.peerAlive = false
	postedMore := posted > q.lastPosted
	q.lastRetired, q.lastPosted = retired, posted

	backlog := q.sends.backlogBefore(limit)
	a.completionDue = backlog.signaled
	a.sending = backlog.bytes > backlog.readBytes
	if !q.dev.iwarp && postedMore && backlog.bytes <= unackedBytes {
		// The new requests would advance the sequence numbers even if the peer were dead.
		a.sending = false
	}
	if backlog.bytes > promptBytes && q.proofs.socket() == nil {
		a.unseenBytes = backlog.bytes
	}
	// Only the device can tell a dead receiver from one that is not ready, and only the
	// device sees the packets that answer a Read.
	mayBeNotReady := backlog.needsReceive && !q.timesSends
	leftToDevice := !q.dev.iwarp && (mayBeNotReady || backlog.readBytes > maxPacket)
	a.suspended = leftToDevice || q.holding.Load()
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
