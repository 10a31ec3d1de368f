package datagram

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// maxTries bounds the connections that fail under one write.
const maxTries = 3

// A way is how a message goes: by link, or else from via to a destination.
type way struct {
	link *link
	via  *Socket
	to   verbs.Destination
	// shortage is why there is no link, if that is the reason.
	shortage error
}

// Write sends one message.
func (t *Table) Write(b []byte, a *Addr) error {
	expired := t.writeExpired()
	for try := 1; ; try++ {
		if isClosed(expired) {
			return t.whyExpired()
		}
		w, err := t.await(a, expired, nil)
		if err != nil {
			return err
		}
		var again bool
		if w.link == nil {
			err = w.send(b)
		} else if err = verbs.CheckSize("message", len(b), MaxMessage); err == nil {
			again, err = w.link.send(b, expired)
		}
		switch {
		case err == nil:
			t.sent.Add(1)
		case again && try < maxTries:
			continue
		case errors.Is(err, syscall.EMSGSIZE):
			t.count(&t.counters.Oversized)
		}
		return err
	}
}

// send sends a datagram. C programs such as udaddy take the queue pair that they
// reply to from the immediate data.
func (w *way) send(b []byte) error {
	err := w.via.qp.Send(w.to, b, w.via.own.qpn, true)
	if err == nil {
		return nil
	}
	if w.shortage != nil && errors.Is(err, syscall.EMSGSIZE) {
		return fmt.Errorf("%w, after a fall back from connected mode (%s)", err, w.shortage.Error())
	}
	return w.via.explain(err)
}

// whyExpired tells a deadline of the caller's from the one that Close sets.
func (t *Table) whyExpired() error {
	if err := t.Err(); err != nil {
		return err
	}
	return os.ErrDeadlineExceeded
}

// Resolve does all that a write does, short of sending.
func (t *Table) Resolve(ctx context.Context, a *Addr) (State, error) {
	var state State
	if err := ctx.Err(); err != nil {
		return state, err
	}
	_, err := t.await(a, ctx.Done(), &state)
	if err == os.ErrDeadlineExceeded {
		err = ctx.Err()
	}
	return state, err
}

// await returns the way to a peer once there is one. The caller is about to
// write, unless it asks for the peer's state.
func (t *Table) await(a *Addr, expired <-chan struct{}, state *State) (way, error) {
	if a.Nameless() {
		if a.via.table != t {
			return way{}, fmt.Errorf("%w: an address without a port serves only the PacketConn that it came from", syscall.EINVAL)
		}
		if state != nil {
			*state = a.namelessState()
		}
		return way{via: a.via, to: a.back}, t.Err()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for dials := 0; ; {
		if err := t.Err(); err != nil {
			return way{}, err
		}
		now := time.Now()
		p, err := t.use(a, now)
		if err != nil {
			return way{}, err
		}
		if p.lost != nil && dials > 0 && (dials > 1 || !errors.Is(p.lost, syscall.ECONNREFUSED)) {
			return way{}, p.lost // only a refusal is quick, and may mean that the advert was old
		}
		t.examine(p, now)

		var until time.Time
		switch {
		case p.probe != nil && p.lost == nil && !p.resolved && !p.connected():
		case p.probe != nil && now.Before(p.holdUntil):
			until = p.holdUntil
		case p.lost != nil:
			return way{}, p.lost
		default:
			wait, err := t.connect(p, now)
			if err != nil {
				return way{}, err
			}
			if !wait {
				return p.way(now, state), nil
			}
			dials++
		}
		if !t.wait(p, until, expired) {
			return way{}, t.whyExpired()
		}
	}
}

func (p *peer) way(now time.Time, state *State) way {
	if state != nil {
		*state = p.state()
	}
	if p.connected() {
		return way{link: p.link}
	}
	if state == nil && p.unanswered.IsZero() {
		p.unanswered = now
	}
	return way{via: p.addr.via, to: p.to, shortage: p.shortage}
}

// wait unlocks the table until p changes, or until a time if that is not zero.
// It reports false if expired is closed first.
func (t *Table) wait(p *peer, until time.Time, expired <-chan struct{}) bool {
	if p.changed == nil {
		p.changed = make(chan struct{})
	}
	changed := p.changed
	p.waiters++
	t.mu.Unlock()
	defer func() {
		t.mu.Lock()
		p.waiters--
	}()
	var held <-chan time.Time
	if !until.IsZero() {
		held = time.After(time.Until(until))
	}
	select {
	case <-changed:
	case <-held:
	case <-t.ctx.Done():
	case <-expired:
		return false
	}
	return true
}
