package datagram

import (
	"errors"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const (
	// firstRecoveryBackoff is the first wait for a new link after falling back.
	firstRecoveryBackoff = time.Second
	// maxFailInterval is the longest that a shortage fails writes under the Fail
	// policy before one of them dials again.
	maxFailInterval = 100 * time.Millisecond
)

// linkState is the part of a peer that belongs to connected mode.
type linkState struct {
	link *link
	// handshake is the handshake in progress, or nil, and role is this end's part in it.
	handshake *task
	role      handshakeRole
	// reportedConnected is the mode that the last ModeChanged event gave.
	reportedConnected bool

	// shortage is the last shortage that failed a dial. It is cleared once messages
	// go over a link again.
	shortage error
	// fellBack means that a shortage has made this end send datagrams. There can
	// still be a link, over which the peer sends.
	fellBack bool
	// No link is dialed before redialAt, and a fallback does not end before holdDownUntil.
	redialAt, holdDownUntil time.Time
	redialBackoff           time.Duration
	recoveryTimer           *time.Timer
}

// connected reports whether messages are sent over the link.
func (s *linkState) connected() bool { return s.link != nil && !s.fellBack }

func (s *linkState) stopRecovery() {
	if s.recoveryTimer != nil {
		s.recoveryTimer.Stop()
	}
}

// cancelHandshake stops the handshake in progress, if any, and discards its result.
func (s *linkState) cancelHandshake() {
	if s.handshake != nil {
		s.handshake.cancel()
		s.handshake = nil
	}
}

func isShortage(err error) bool {
	return errors.Is(err, verbs.ErrNoQueuePairs) || errors.Is(err, verbs.ErrNoMemory)
}

// wantsLinkLocked reports whether both ends have connected mode turned on.
func (t *Table) wantsLinkLocked(p *peer) bool {
	return t.cfg.Policy != NeverConnect && p.id.linkPort != 0
}

// maybeConnectLocked applies the policy to a write, and reports whether the write
// must wait for a handshake.
func (t *Table) maybeConnectLocked(p *peer, now time.Time) (mustWait bool, err error) {
	switch {
	case p.fellBack:
		t.maybeRecoverLocked(p, now)
		return false, nil
	case p.link != nil:
		return false, nil
	case !t.wantsLinkLocked(p):
		p.shortage = nil
		return false, nil
	case p.handshake != nil:
		return true, nil
	case p.shortage != nil && now.Before(p.redialAt):
		return false, p.shortage
	}
	t.startDialLocked(p)
	return true, nil
}

// maybeRecoverLocked takes the next step towards ending a fallback, if that is due.
// It dials if there is no link, and otherwise starts to send over the link.
func (t *Table) maybeRecoverLocked(p *peer, now time.Time) {
	if t.cfg.Policy != Recover || !p.fellBack {
		return
	}
	if p.link == nil {
		canDial := p.handshake == nil && p.lostErr == nil && p.addr.via != nil && t.wantsLinkLocked(p)
		if canDial && !now.Before(p.redialAt) {
			t.startDialLocked(p)
		}
		return
	}
	if now.Before(p.holdDownUntil) {
		return
	}
	p.stopRecovery()
	p.fellBack = false
	p.shortage = nil
	p.holdDownUntil = now.Add(t.cfg.HoldDown)
	t.reportModeLocked(p, nil)
}

// dialFailedLocked applies the policy to the failure of a dial.
func (t *Table) dialFailedLocked(p *peer, err error) {
	now := time.Now()
	switch {
	case isShortage(err):
		t.handleShortageLocked(p, err, now)
	case p.fellBack:
		// The peer's advert may be out of date. The next write starts a probe, and
		// writes also start the next dial.
		p.unansweredSince = longAgo
		t.postponeRedialLocked(p, now)
	default:
		t.markLostLocked(p, err)
	}
}

func (t *Table) handleShortageLocked(p *peer, err error, now time.Time) {
	switch t.cfg.Policy {
	case Fail:
		p.redialAt = now.Add(min(maxFailInterval, t.timing.firstRetry))
	case Stay:
		p.fellBack = true
	default:
		if !p.fellBack && !now.Before(p.holdDownUntil) {
			p.redialBackoff = 0 // the last link outlasted the hold-down time
		}
		p.fellBack = true
		t.postponeRedialLocked(p, now)
		t.scheduleRecoveryLocked(p, p.redialAt.Sub(now))
	}
	p.shortage = err
	p.probeBackoff = 0
	t.emitLocked(Shortage, p, err)
}

// postponeRedialLocked sets the time of the next attempt to recover.
func (t *Table) postponeRedialLocked(p *peer, now time.Time) {
	p.redialBackoff = backoff.Next(p.redialBackoff, firstRecoveryBackoff, t.cfg.MaxBackoff)
	p.redialAt = now.Add(jitter(p.redialBackoff))
	if p.redialAt.Before(p.holdDownUntil) {
		p.redialAt = p.holdDownUntil
	}
}

// scheduleRecoveryLocked arranges an attempt to recover, even if nothing is written.
func (t *Table) scheduleRecoveryLocked(p *peer, after time.Duration) {
	p.stopRecovery()
	p.recoveryTimer = time.AfterFunc(after, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if !t.closed && t.containsLocked(p) {
			t.maybeRecoverLocked(p, time.Now())
		}
	})
}

// setLinkLocked makes l the link of p. Messages are sent over it as soon as the
// policy allows.
func (t *Table) setLinkLocked(p *peer, l *link) {
	if p.link != nil {
		p.link.retireLocked(afterWriter) // the peer has replaced it, but may still be reading
	}
	p.link = l
	p.probeBackoff = 0
	if !p.fellBack {
		p.shortage = nil
	}
	now := time.Now()
	t.markUsedLocked(p, now)
	t.confirmLocked(p)
	t.maybeRecoverLocked(p, now)
	t.reportModeLocked(p, nil)
}

// disconnectLocked retires the link of p, and cancels any handshake for a new one.
func (t *Table) disconnectLocked(p *peer, cause error, mode retireMode) {
	p.cancelHandshake()
	if p.link != nil && !t.closed {
		p.link.retireLocked(mode)
		p.link = nil
	}
	t.reportModeLocked(p, cause)
}

// reportModeLocked emits an event if the mode of p has changed, and wakes its waiters.
func (t *Table) reportModeLocked(p *peer, cause error) {
	if p.reportedConnected != p.connected() {
		p.reportedConnected = p.connected()
		t.emitLocked(ModeChanged, p, cause)
	}
	p.wake()
}
