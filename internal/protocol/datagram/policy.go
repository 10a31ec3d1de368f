package datagram

import (
	"errors"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const (
	// firstRecovery is the first backoff after a fall back.
	firstRecovery = time.Second
	// failFor is how long, at most, a shortage fails writes before one tries again.
	failFor = 100 * time.Millisecond
)

// A connection is a peer's part in connected mode.
type connection struct {
	link *link
	// opening makes a link. It is ours, and no peer's request, if dialing.
	opening *task
	dialing bool
	// reported is the mode that the last event gave.
	reported bool

	// shortage is the last one met, until there is a link to send on. fallen
	// means that it has made this end send datagrams.
	shortage error
	fallen   bool
	// No link is dialed before redialAt, and none is returned to before heldUntil.
	redialAt, heldUntil time.Time
	redialBackoff       time.Duration
	recovery            *time.Timer
}

// connected reports whether messages go by the link.
func (c *connection) connected() bool { return c.link != nil && !c.fallen }

func (c *connection) stopRecovery() {
	if c.recovery != nil {
		c.recovery.Stop()
	}
}

func (t *Table) wantsLink(p *peer) bool { return t.cfg.Policy != NeverConnect && p.id.linkPort != 0 }

// connect applies the policy to a write, which must wait for a link if it says so.
func (t *Table) connect(p *peer, now time.Time) (wait bool, err error) {
	switch {
	case p.fallen:
		t.tryRecovery(p, now)
		return false, nil
	case p.link != nil:
		return false, nil
	case !t.wantsLink(p):
		p.shortage = nil
		return false, nil
	case p.opening != nil:
		return true, nil
	case p.shortage != nil && now.Before(p.redialAt):
		return false, p.shortage
	}
	t.startDial(p)
	return true, nil
}

// tryRecovery leaves datagrams, or tries to, if it is time.
func (t *Table) tryRecovery(p *peer, now time.Time) {
	switch {
	case t.cfg.Policy != Recover || !p.fallen:
	case p.link != nil:
		if !now.Before(p.heldUntil) {
			p.stopRecovery()
			p.fallen, p.shortage, p.heldUntil = false, nil, now.Add(t.cfg.HoldDown)
			t.settle(p, nil)
		}
	case p.opening == nil && p.lost == nil && p.addr.via != nil && t.wantsLink(p) && !now.Before(p.redialAt):
		t.startDial(p)
	}
}

func isShortage(err error) bool {
	return errors.Is(err, verbs.ErrNoQueuePairs) || errors.Is(err, verbs.ErrNoMemory)
}

// dialFailed applies the policy.
func (t *Table) dialFailed(p *peer, err error) {
	now := time.Now()
	switch {
	case !isShortage(err) && p.fallen:
		// The advert may be old. The next write finds out, and brings the next try.
		p.unanswered = longAgo
		t.putOff(p, now)
		return
	case !isShortage(err):
		t.lose(p, err)
		return
	case t.cfg.Policy == Fail:
		p.redialAt = now.Add(min(failFor, t.timing.step))
	case t.cfg.Policy == Stay:
		p.fallen = true
	default:
		if !p.fallen && !now.Before(p.heldUntil) {
			p.redialBackoff = 0 // the last link lasted
		}
		p.fallen = true
		t.putOff(p, now)
		t.scheduleRecovery(p, p.redialAt.Sub(now))
	}
	p.shortage, p.backoff = err, 0
	t.emit(Shortage, p, err)
}

// putOff sets the time of the next attempt to recover.
func (t *Table) putOff(p *peer, now time.Time) {
	p.redialBackoff = min(max(2*p.redialBackoff, firstRecovery), t.cfg.MaxBackoff)
	if p.redialAt = now.Add(jitter(p.redialBackoff)); p.redialAt.Before(p.heldUntil) {
		p.redialAt = p.heldUntil
	}
}

func (t *Table) scheduleRecovery(p *peer, after time.Duration) {
	p.stopRecovery()
	p.recovery = time.AfterFunc(after, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if !t.closed && t.holds(p) {
			t.tryRecovery(p, time.Now())
		}
	})
}

// attach makes l the link that p's messages go by, as far as the policy allows.
func (t *Table) attach(p *peer, l *link) {
	if p.link != nil {
		p.link.retire(false) // the peer has given it up, but may be reading on
	}
	if p.link, p.backoff = l, 0; !p.fallen {
		p.shortage = nil
	}
	now := time.Now()
	t.touch(p, now)
	t.confirm(p)
	t.tryRecovery(p, now)
	t.settle(p, nil)
}

// disconnect gives up p's link, and the making of one. urgent is as for retire.
func (t *Table) disconnect(p *peer, cause error, urgent bool) {
	abandon(&p.opening)
	if p.link != nil && !t.closed {
		p.link.retire(urgent)
		p.link = nil
	}
	t.settle(p, cause)
}

// settle reports a change of mode, if there has been one.
func (t *Table) settle(p *peer, cause error) {
	if p.reported != p.connected() {
		p.reported = p.connected()
		t.emit(ModeChanged, p, cause)
	}
	p.wake()
}
