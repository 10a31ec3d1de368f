package datagram

import (
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// probeState is the part of a peer that tracks whether it is still reachable.
type probeState struct {
	// unansweredSince is when the first datagram was sent after the peer was last
	// confirmed. It is zero if none has been.
	unansweredSince time.Time
	// checked counts the changes to the network that need no further probe.
	checked changeCounts

	// probe is the probe in progress, or nil.
	probe *task
	// confirmedDuringProbe means that the peer has been confirmed since probe began.
	confirmedDuringProbe bool
	// holdWritesUntil is the time until which writes wait for the result of probe.
	holdWritesUntil time.Time

	// lostErr is why writes fail, or nil if the peer is not lost.
	lostErr error
	// lossReported means that there has been a Lost event, so a Returned event is due
	// when the peer answers again.
	lossReported bool
	// The first write to a lost peer after reprobeAt starts a probe. probeBackoff
	// sets reprobeAt after the next failure.
	reprobeAt    time.Time
	probeBackoff time.Duration
}

// changeCounts count the changes to the network that may affect a peer.
type changeCounts struct {
	// moves are changes of an interface, the local address or the peer's hardware
	// address. Only a probe shows that the peer is still reachable after one.
	moves uint32
	// routes are changes of routing. A message from the peer makes a probe needless.
	routes uint32
}

// networkChanges returns the present counts for the peer's host and socket.
func (p *peer) networkChanges() changeCounts {
	var counts changeCounts
	if via := p.addr.via; via != nil {
		counts = via.changes
	}
	counts.moves += p.host.moves
	return counts
}

// cancelProbe stops the probe in progress, if any, and discards its result.
func (p *peer) cancelProbe() {
	if p.probe != nil {
		p.probe.cancel()
		p.probe = nil
	}
}

// confirmLocked records evidence that the peer is alive, such as a message from it.
func (t *Table) confirmLocked(p *peer) {
	p.unansweredSince = time.Time{}
	p.confirmedDuringProbe = true
	p.checked.routes = p.networkChanges().routes
	t.clearLostLocked(p)
}

// clearLostLocked lets writes to p succeed again.
func (t *Table) clearLostLocked(p *peer) {
	if p.lostErr == nil {
		return
	}
	p.lostErr = nil
	if p.lossReported {
		p.lossReported = false
		t.emitLocked(Returned, p, nil)
	}
	p.wake()
}

// markLostLocked makes writes to p fail until it answers again.
func (t *Table) markLostLocked(p *peer, cause error) {
	t.disconnectLocked(p, cause, interruptWriter)
	p.lostErr = cause
	if !p.lossReported && p.identified() {
		p.lossReported = true
		t.emitLocked(Lost, p, cause)
	}
	p.reprobeAt = time.Now().Add(jitter(p.probeBackoff))
	p.probeBackoff = backoff.Next(p.probeBackoff, t.timing.firstRetry, 2*t.timing.maxRetry)
}

// maybeProbeLocked starts a probe if a write to p calls for one.
func (t *Table) maybeProbeLocked(p *peer, now time.Time) {
	if p.lostErr != nil {
		t.maybeProbeLostLocked(p, now)
		return
	}
	if p.probe != nil {
		return
	}
	timing := &t.timing
	changes := p.networkChanges()
	switch {
	case !p.hasPath():
		t.startProbeLocked(p, timing.probeTimeout, time.Time{})
	case p.probingOff || timing.probeAfter < 0:
		// Only the first resolution is allowed.
	case changes.moves != p.checked.moves:
		t.startProbeLocked(p, timing.probeTimeout, now.Add(timing.firstRetry))
	case changes.routes != p.checked.routes:
		t.startProbeLocked(p, timing.probeTimeout, time.Time{})
	case p.connected():
		// The stream's acknowledgements show that the peer is alive.
	case !p.unansweredSince.IsZero() && now.Sub(p.unansweredSince) >= timing.probeAfter:
		t.startProbeLocked(p, timing.probeTimeout, time.Time{})
	}
}

// maybeProbeLostLocked is maybeProbeLocked for a peer that is lost.
func (t *Table) maybeProbeLostLocked(p *peer, now time.Time) {
	timing := &t.timing
	changes := p.networkChanges()
	moved := changes.moves != p.checked.moves
	if moved {
		p.cancelProbe() // its next request may be a long time away
	}
	if p.probe != nil {
		return
	}
	if now.Sub(p.reprobeAt) > t.cfg.Timeout() {
		// The error is too old to return, so the write waits for a new result.
		t.startProbeLocked(p, timing.probeTimeout, now.Add(t.cfg.Timeout()))
		return
	}
	if changes == p.checked && now.Before(p.reprobeAt) {
		return
	}
	// The write waits only if a prompt reply is likely. A peer that is known to be
	// silent must not delay the caller's writes to other peers.
	var holdWritesUntil time.Time
	if moved || p.probeBackoff <= timing.firstRetry || errors.Is(p.lostErr, syscall.ECONNREFUSED) {
		holdWritesUntil = now.Add(timing.firstRetry)
	}
	t.startProbeLocked(p, 2*timing.maxRetry, holdWritesUntil)
}

// startProbeLocked starts a probe that gives up after timeout.
func (t *Table) startProbeLocked(p *peer, timeout time.Duration, holdWritesUntil time.Time) {
	p.checked = p.networkChanges()
	p.confirmedDuringProbe = false
	p.holdWritesUntil = holdWritesUntil

	query := sidrQuery{
		remote:     p.addr.remote,
		sockets:    t.sockets,
		timeout:    timeout,
		firstRetry: t.timing.firstRetry,
		counter:    &t.counters.Probes,
	}
	switch {
	case p.lostErr != nil:
		query.firstRetry = max(query.firstRetry, p.probeBackoff)
	case !p.identified():
		query.counter = &t.counters.Resolutions
	}
	if !p.anySocket {
		query.sockets = []*Socket{p.addr.via}
	}
	p.probe = t.startTaskLocked(func(ctx context.Context, self *task) {
		reply, err := t.runQuery(ctx, query)
		t.mu.Lock()
		defer t.mu.Unlock()
		if p.probe != self || t.closed {
			return
		}
		p.probe = nil
		if err != nil {
			t.probeFailedLocked(p, err)
		} else {
			t.probeAnsweredLocked(p, reply)
		}
		p.wake()
	})
}

func (t *Table) probeFailedLocked(p *peer, err error) {
	// A peer that was confirmed during the probe is alive, though it may not answer
	// SIDR. Only a refusal overrides that.
	alive := p.confirmedDuringProbe && p.hasPath()
	if !alive || errors.Is(err, verbs.ErrNoListener) {
		t.markLostLocked(p, err)
	}
}

func (t *Table) probeAnsweredLocked(p *peer, reply sidrReply) {
	if reply.via.closed {
		return
	}
	if p.addr.via != reply.via {
		if t.findLocked(p.addr.remote, reply.via) != nil {
			t.removeLocked(p) // the entry for that socket takes its place
			return
		}
		t.setSocketLocked(p, reply.via)
	}
	if p.link != nil && p.link.localLID != reply.localLID {
		t.disconnectLocked(p, errLocalChanged, afterWriter)
	}
	changed := t.setIdentityLocked(p, reply.id)
	p.setDestination(reply.dest)
	if !p.unansweredSince.IsZero() {
		p.unansweredSince = time.Now()
	}
	// A peer that answers probes may still fail every dial, so it keeps its backoff
	// until it has a link.
	needsLink := t.wantsLinkLocked(p) && !p.fellBack && p.link == nil
	if !needsLink {
		p.probeBackoff = 0
	}
	t.clearLostLocked(p)
	if changed {
		t.emitLocked(Changed, p, nil)
	}
}
