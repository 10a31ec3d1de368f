//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// opening starts the connection's timers and lets sends be posted. The caller
// holds mu.
func (q *queuePair) opening(dialed bool) {
	timeout := q.options.Timeout()
	q.canRead = q.info.InitiatorDepth > 0
	q.info.Timers = q.timers
	q.initProofs()
	if !q.dev.iwarp || q.canRead || q.proofs.socket() != nil {
		q.info.DetectionTime = detectionTime(q.timers, timeout)
	}
	q.watchdog = newWatchdog(q.timers, timeout)
	q.holding.Store(!dialed && q.dev.isSIW())
	q.opened.Store(true)
	if q.failing.Load() {
		return
	}
	q.timer = time.AfterFunc(q.watchdog.period, q.watch)
	if q.holding.Load() {
		q.start = time.AfterFunc(holdSends, q.speakFirst)
	} else if dialed && q.dev.iwarp {
		q.start = time.AfterFunc(firstNudge, func() { q.nudge(firstNudge) })
	}
}

// watch is the watchdog's look at the connection.
func (q *queuePair) watch() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.pollMu.Lock()
	defer q.pollMu.Unlock()
	// The owner may be away, with the answer waiting.
	for q.harvest() {
	}
	q.sendMu.Lock()
	defer q.sendMu.Unlock()
	if q.failing.Load() {
		return
	}
	probe, dead, next := q.watchdog.look(time.Now(), q.signs())
	if dead {
		q.fail(fmt.Errorf("%w: no answer within the failure timeout of %v", verbs.ErrPeerLost, q.options.Timeout()))
		return
	}
	if probe {
		q.probe(q.proof())
	}
	q.timer.Reset(next)
}

// signs collects what has happened since it was last called.
func (q *queuePair) signs() signs {
	retired, horizon := q.sends.retired.Load(), q.sends.posted.Load()
	s := signs{heard: q.heard, advanced: retired > q.lastRetired, probing: q.probing}
	if q.probing {
		// What iWARP completes behind the probe has only reached a socket.
		horizon = q.probeAt
		s.advanced = s.advanced && q.lastRetired < horizon
	}
	q.heard, q.lastRetired = false, retired
	ahead := q.sends.before(horizon)
	s.due, s.bytes = ahead.signaled, ahead.bytes
	s.excused = !q.dev.iwarp && ahead.needsReceive || q.holding.Load()
	return s
}

// probe asks the peer for a sign of life. Where no answer comes back, it still
// draws a reset from a peer that has restarted. The caller holds pollMu and sendMu.
func (q *queuePair) probe(p *proof) {
	if !q.probing && !q.holding.Load() && !q.failing.Load() {
		q.probing, q.probeByTCP, q.probeAt = true, p.byTCP, q.postOwn(tagProbe, p)
	}
}

// siw has two faults around the end of the MPA handshake.
const (
	// As the dialer, it fails if data is queued behind the reply; as the
	// acceptor, it does not wait for the dialer to speak first, as RFC 5044
	// requires. So an acceptor keeps its sends until a message has come, or
	// for holdSends.
	holdSends = 50 * time.Millisecond

	// As the acceptor, it may leave the dialer's first frame unread until more
	// bytes follow. So a dialer that has had no message sends empty Writes,
	// after waits that grow from firstNudge to lastNudge.
	firstNudge = 10 * time.Millisecond
	lastNudge  = 1000 * time.Millisecond
)

// speakFirst stops waiting for the dialer. In case it did speak, the answer to a
// Read frees what was stranded.
func (q *queuePair) speakFirst() {
	if !q.releaseHeld() || !q.canRead {
		return
	}
	if socket := q.proofs.socket(); socket != nil {
		if state, ok := socket.state(); ok && state.unread == 0 {
			return
		}
	}
	q.pollMu.Lock()
	defer q.pollMu.Unlock()
	q.sendMu.Lock()
	defer q.sendMu.Unlock()
	q.probe(&q.proofs.read)
}

func (q *queuePair) nudge(waited time.Duration) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.pollMu.Lock()
	defer q.pollMu.Unlock()
	q.sendMu.Lock()
	defer q.sendMu.Unlock()
	if q.received || q.failing.Load() {
		return
	}
	if !q.nudging && q.sends.posted.Load() > 0 {
		q.nudging = true
		q.postOwn(tagNudge, &q.proofs.emptyWrite)
	}
	if wait := 4 * waited; wait <= lastNudge {
		q.start = time.AfterFunc(wait, func() { q.nudge(wait) })
	}
}
