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

// maxLinkTries bounds the number of links that one write tries, if each of them fails.
const maxLinkTries = 3

// A sendPath says how to send one message: over link if that is not nil, and
// otherwise as a datagram from via to dest. It is used without Table.mu.
type sendPath struct {
	link *link
	via  *Socket
	dest verbs.Destination
	// shortage, if not nil, is why the message is not sent over a link.
	shortage error
}

// Write sends one message.
func (t *Table) Write(b []byte, a *Addr) error {
	t.writing.Add(1)
	defer t.writing.Add(-1)
	expired := t.gate.writeExpired()
	for try := 1; ; try++ {
		if isClosed(expired) {
			return t.deadlineErr()
		}
		path, err := t.awaitPath(a, expired, nil)
		if err != nil {
			return err
		}
		canRetry := false
		if path.link == nil {
			err = path.sendDatagram(b)
		} else {
			canRetry, err = path.link.send(b, expired)
		}
		switch {
		case err == nil:
			t.sent.Add(1)
		case canRetry && try < maxLinkTries:
			continue
		case errors.Is(err, syscall.EMSGSIZE):
			t.increment(&t.counters.Oversized)
		}
		return err
	}
}

func (path *sendPath) sendDatagram(b []byte) error {
	// The immediate data is this end's queue pair number, because C programs such as
	// udaddy take from it the queue pair to which they reply.
	err := path.via.qp.Send(path.dest, b, path.via.own.qpn, true)
	if err == nil {
		return nil
	}
	if path.shortage != nil && errors.Is(err, syscall.EMSGSIZE) {
		return fmt.Errorf("%w, after a fall back from connected mode (%s)", err, path.shortage.Error())
	}
	return path.via.handleError(err)
}

// Resolve does everything that Write does except send, and returns the peer's state.
func (t *Table) Resolve(ctx context.Context, a *Addr) (State, error) {
	var state State
	if err := ctx.Err(); err != nil {
		return state, err
	}
	_, err := t.awaitPath(a, ctx.Done(), &state)
	if err == os.ErrDeadlineExceeded {
		err = ctx.Err()
	}
	return state, err
}

// awaitPath returns the path to a peer. It starts any probe or dial that is needed,
// and waits for those until expired is closed. If state is nil, the caller is about
// to send. Otherwise it only wants the peer's state, which is stored there.
//
// It takes t.mu, and releases it while it waits.
func (t *Table) awaitPath(a *Addr, expired <-chan struct{}, state *State) (sendPath, error) {
	if a.portless() {
		return t.portlessPath(a, state)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	handshakeWaits := 0
	for {
		if err := t.Err(); err != nil {
			return sendPath{}, err
		}
		// The entry may have been removed during the last wait, so it is looked up again.
		now := time.Now()
		p, err := t.outboundEntryLocked(a, now)
		if err != nil {
			return sendPath{}, err
		}
		if p.lostErr != nil && handshakeWaits > 0 {
			// A refusal is quick, and may only mean that the peer's advert was out of
			// date. So it is the one failure that is followed by a second try.
			tryAgain := handshakeWaits == 1 && errors.Is(p.lostErr, syscall.ECONNREFUSED)
			if !tryAgain {
				return sendPath{}, p.lostErr
			}
		}
		t.maybeProbeLocked(p, now)

		var waitUntil time.Time
		switch {
		case p.probe != nil && p.lostErr == nil && !p.hasPath():
			// There is nowhere to send until the probe ends, so the wait has no limit.
		case p.probe != nil && now.Before(p.holdWritesUntil):
			waitUntil = p.holdWritesUntil
		case p.lostErr != nil:
			return sendPath{}, p.lostErr
		default:
			mustWait, err := t.maybeConnectLocked(p, now)
			if err != nil {
				return sendPath{}, err
			}
			if !mustWait {
				return p.usePath(now, state), nil
			}
			handshakeWaits++
		}
		timedOut := t.waitLocked(p, waitUntil, expired)
		if timedOut {
			return sendPath{}, t.deadlineErr()
		}
	}
}

// portlessPath is awaitPath for a peer that is known only by its queue pair.
func (t *Table) portlessPath(a *Addr, state *State) (sendPath, error) {
	if a.via.table != t {
		return sendPath{}, fmt.Errorf("%w: an address without a port serves only the PacketConn that it came from",
			syscall.EINVAL)
	}
	if state != nil {
		*state = a.portlessState()
	}
	return sendPath{via: a.via, dest: a.replyTo}, t.Err()
}

// usePath returns the peer's path, and treats state as awaitPath does. If a datagram
// is about to be sent, it starts the time after which silence leads to a probe.
func (p *peer) usePath(now time.Time, state *State) sendPath {
	if state != nil {
		*state = p.state()
	}
	if p.connected() {
		return sendPath{link: p.link}
	}
	if state == nil && p.unansweredSince.IsZero() {
		p.unansweredSince = now
	}
	return sendPath{via: p.addr.via, dest: p.dest, shortage: p.shortage}
}

// waitLocked waits until p changes, the table ends, expired is closed, or the time
// until has come, unless that is zero. It reports whether expired ended the wait. It
// releases t.mu while it waits.
func (t *Table) waitLocked(p *peer, until time.Time, expired <-chan struct{}) (timedOut bool) {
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
	var due <-chan time.Time
	if !until.IsZero() {
		due = time.After(time.Until(until))
	}
	select {
	case <-changed:
	case <-due:
	case <-t.ctx.Done():
	case <-expired:
		return true
	}
	return false
}
