package liveness

import (
	"container/list"
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/instant"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// StallLimit returns the longest that a connection lasts without progress while its peer
// is heard, given the limit on the peer's silence.
func StallLimit(limit time.Duration) time.Duration { return 6 * limit }

// A Watch applies the rules to one connection. Until it joins a path, it has only its
// own evidence.
type Watch struct {
	// Limit is the longest that a dead peer may go unnoticed. It must not change while
	// the Watch is on a path.
	Limit time.Duration

	path    *path
	element *list.Element
	leave   func()

	// due is when the next Check should come, or zero if none is scheduled.
	due time.Time
	// The peer's silence and the connection's stall begin no earlier than these times,
	// which allow for the pauses of this process.
	silentFrom, stalledFrom time.Time
}

// Evidence is what one connection knows of its peer.
type Evidence struct {
	// Heard is when the peer was last known to be alive. It must not be too late.
	Heard time.Time
	// Progressed is when the connection was last known to work. It may be too late by
	// an eighth of the limit.
	Progressed time.Time
	// Asked is when the peer began to owe an answer. Silence before then does not count.
	Asked time.Time
}

// Margin is how long before the limit a peer is declared lost, because timers fire late
// and never early.
func (w *Watch) Margin() time.Duration { return w.Limit / 16 }

// Check shares e with the path, and returns how long the connection has left if nothing
// more is heard. If it has no time left, the error matches verbs.ErrPeerLost.
func (w *Watch) Check(now time.Time, e Evidence) (left time.Duration, err error) {
	heard := e.Heard
	if w.path != nil {
		heard = w.path.hear(heard)
	}
	w.silentFrom = instant.Later(w.silentFrom, instant.Later(heard, e.Asked))
	w.stalledFrom = instant.Later(w.stalledFrom, instant.Later(e.Progressed, e.Asked))
	if late := now.Sub(w.due); !w.due.IsZero() && late > w.Margin() {
		w.silentFrom = w.silentFrom.Add(min(late, now.Sub(w.silentFrom)))
		w.stalledFrom = w.stalledFrom.Add(min(late, now.Sub(w.stalledFrom)))
	}
	w.due = time.Time{}

	maxSilence := w.Limit - w.Margin()
	if w.path != nil && now.Sub(w.silentFrom) >= maxSilence {
		w.silentFrom = instant.Later(w.silentFrom, w.path.poll(now, w.Limit))
	}
	silence, stall := now.Sub(w.silentFrom), now.Sub(w.stalledFrom)
	maxStall := StallLimit(w.Limit) - w.Limit/4
	switch {
	case silence >= maxSilence:
		if w.path != nil {
			w.path.reportLoss(now, w.Limit)
		}
		return 0, fmt.Errorf("%w: no answer for %v", verbs.ErrPeerLost, silence.Round(time.Millisecond))
	case stall >= maxStall:
		return 0, fmt.Errorf("%w: it is still heard from, but nothing has got through on this connection for %v",
			verbs.ErrPeerLost, stall.Round(time.Millisecond))
	}
	return min(maxSilence-silence, maxStall-stall), nil
}

// Schedule records that the next Check is wanted within d, and returns the wait to give
// the timer. Long waits end on common ticks, so that many peers cost few wake-ups.
func (w *Watch) Schedule(now time.Time, d time.Duration) time.Duration {
	if tick := w.Margin(); tick > 0 && d > w.Limit/4 {
		d -= time.Duration(now.Add(d).UnixNano()) % tick
	}
	w.due = now.Add(d)
	return d
}

// Starved reports whether the peer has been heard on another connection at least half the
// limit after heard, which is when this one last heard it. It may poll the others.
func (w *Watch) Starved(now, heard time.Time) bool {
	if w.path == nil || now.Sub(heard) < w.Limit/2 {
		return false
	}
	return w.path.poll(now, w.Limit).Sub(heard) >= w.Limit/2
}

// A Duty says what a connection has to do while it is idle, if something outside the
// process probes the peer for it, as TCP's keepalive does.
type Duty uint8

const (
	// Alone means that no other evidence exists. The prober may end the connection after
	// the limit, and the timer may be off.
	Alone Duty = iota
	// Watching means that the connection keeps calling Check, for itself and for others.
	Watching
	// Covered means that another connection is Watching. The prober may end this one only
	// after the stall limit, and the timer may be off.
	Covered
)

// Duty returns the connection's duty. Member.Wake is called when it ceases to be Alone,
// and when one that was Covered has to watch.
func (w *Watch) Duty() Duty {
	p := w.path
	if p == nil {
		return Alone
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.members == 1:
		return Alone
	case p.groups[w.Limit].Front() == w.element:
		return Watching
	}
	return Covered
}

// Joined reports whether w is on a path.
func (w *Watch) Joined() bool { return w.path != nil }

// Leave takes w off its path, if it is on one.
func (w *Watch) Leave() {
	if w.path != nil {
		w.leave()
		w.path, w.element, w.leave = nil, nil, nil
	}
}
