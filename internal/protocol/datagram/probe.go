package datagram

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A doubt is the state of asking whether a peer is still where it was.
type doubt struct {
	// unanswered is when the first datagram since the last sign of life was sent.
	unanswered time.Time
	seen       epoch

	probe *task
	// heard means that there has been a sign of life since the probe began.
	heard bool
	// Writers wait for the probe until holdUntil.
	holdUntil time.Time

	// lost is why writes fail. The first after retryAt starts a probe.
	lost error
	// announced means that the loss was an event, as the return will be.
	announced bool
	retryAt   time.Time
	backoff   time.Duration
}

// An epoch counts the changes to the network that concern a peer.
type epoch struct{ moves, reroutes uint32 }

func (p *peer) epoch() epoch {
	e := epoch{moves: p.host.moves}
	if via := p.addr.via; via != nil {
		e.moves += via.moves
		e.reroutes = via.reroutes
	}
	return e
}

// confirm notes a sign of life.
func (t *Table) confirm(p *peer) {
	p.unanswered, p.heard, p.seen.reroutes = time.Time{}, true, p.epoch().reroutes
	t.revive(p)
}

func (t *Table) revive(p *peer) {
	if p.lost == nil {
		return
	}
	if p.lost = nil; p.announced {
		p.announced = false
		t.emit(Returned, p, nil)
	}
	p.wake()
}

// lose makes writes to p fail until it answers again.
func (t *Table) lose(p *peer, cause error) {
	t.disconnect(p, cause, true)
	if p.lost = cause; !p.announced && p.id != (advert{}) {
		p.announced = true
		t.emit(Lost, p, cause)
	}
	p.retryAt = time.Now().Add(jitter(p.backoff))
	p.backoff = min(max(2*p.backoff, t.timing.step), 2*t.timing.longStep)
}

// jitter returns from a half to fifteen sixteenths of d.
func jitter(d time.Duration) time.Duration { return d/2 + rand.N(d/16*7+1) }

// examine starts a probe if a write to p calls for one.
func (t *Table) examine(p *peer, now time.Time) {
	tm, e := &t.timing, p.epoch()
	moved := e.moves != p.seen.moves
	if moved && p.lost != nil {
		abandon(&p.probe) // its next request may be a long way off
	}
	switch {
	case p.probe != nil:
	case p.lost != nil && now.Sub(p.retryAt) > t.cfg.Timeout():
		t.startProbe(p, tm.patience, now.Add(t.cfg.Timeout())) // the verdict is too old to pass on
	case p.lost != nil:
		if e == p.seen && now.Before(p.retryAt) {
			return
		}
		// A peer that is known to be silent must not hold up writes to others.
		var hold time.Time
		if moved || p.backoff <= tm.step || errors.Is(p.lost, syscall.ECONNREFUSED) {
			hold = now.Add(tm.step)
		}
		t.startProbe(p, 2*tm.longStep, hold)
	case !p.resolved && !p.connected():
		t.startProbe(p, tm.patience, time.Time{})
	case p.unprobed || tm.quiet < 0:
	case moved:
		t.startProbe(p, tm.patience, now.Add(tm.step))
	case e != p.seen:
		t.startProbe(p, tm.patience, time.Time{})
	case p.connected(): // its acknowledgements are signs of life
	case !p.unanswered.IsZero() && now.Sub(p.unanswered) >= tm.quiet:
		t.startProbe(p, tm.patience, time.Time{})
	}
}

func (t *Table) startProbe(p *peer, patience time.Duration, holdUntil time.Time) {
	p.seen, p.heard, p.holdUntil = p.epoch(), false, holdUntil
	q := question{
		remote: p.addr.remote, sockets: t.sockets, patience: patience, wait: t.timing.step, counter: &t.counters.Probes,
	}
	switch {
	case p.lost != nil:
		q.wait = max(q.wait, p.backoff)
	case p.id == advert{}:
		q.counter = &t.counters.Resolutions
	}
	if !p.routed {
		q.sockets = []*Socket{p.addr.via}
	}
	p.probe = t.start(func(ctx context.Context, k *task) {
		a, err := t.ask(ctx, q)
		t.mu.Lock()
		defer t.mu.Unlock()
		if p.probe == k && !t.closed {
			p.probe = nil
			t.conclude(p, a, err)
			p.wake()
		}
	})
}

// A question is one probe.
type question struct {
	remote netip.AddrPort
	// sockets are those that it may go through.
	sockets        []*Socket
	patience, wait time.Duration
	counter        *int64
}

type answer struct {
	via *Socket
	// ownLID is the socket's when it asked.
	ownLID uint16
	to     verbs.Destination
	id     advert
}

// ask sends requests at growing intervals until one is answered. Earlier ones
// stay open, since a slow peer may answer only the first.
func (t *Table) ask(ctx context.Context, q question) (answer, error) {
	var asking sync.WaitGroup
	defer asking.Wait()
	silence := fmt.Errorf("%w: no answer to SIDR within %v (see FailureTimeout)", verbs.ErrUnreachable, q.patience.Round(time.Millisecond))
	ctx, cancel := context.WithTimeout(ctx, q.patience)
	defer cancel()
	via, err := route(ctx, q.sockets, q.remote)
	if err != nil {
		return answer{}, err
	}

	type outcome struct {
		answer
		err error
	}
	outcomes := make(chan outcome)
	again := time.NewTimer(0)
	defer again.Stop()
	for wait := q.wait; ; {
		select {
		case <-ctx.Done():
			return answer{}, silence
		case <-again.C:
			again.Reset(wait + rand.N(wait/8+1))
			wait = max(wait, min(2*wait, t.timing.longStep))
			t.count(q.counter)
			asking.Go(func() {
				a, err := via.resolve(ctx, q.remote)
				select {
				case outcomes <- outcome{a, err}:
				case <-ctx.Done():
				}
			})
		case o := <-outcomes:
			if verbs.Retryable(o.err) {
				silence = o.err
			} else if o.err == nil || ctx.Err() == nil && !errors.Is(o.err, context.DeadlineExceeded) {
				return o.answer, o.err
			}
		}
	}
}

// resolve sends one request.
func (s *Socket) resolve(ctx context.Context, remote netip.AddrPort) (answer, error) {
	if local := s.addr.Addr(); local.Is4() != remote.Addr().Is4() {
		return answer{}, fmt.Errorf("%w: %v and %v are of different families", verbs.ErrUnreachable, local, remote.Addr())
	}
	own := s.advert()
	to, data, err := s.qp.Resolve(ctx, remote, own.marshal())
	if err != nil {
		return answer{}, s.explain(err)
	}
	id, ours := parseAdvert(data)
	if id.qpn = to.QPN; !ours {
		id.lid = to.LID
	}
	return answer{via: s, ownLID: own.lid, to: to, id: id}, nil
}

// conclude acts on the outcome of a probe.
func (t *Table) conclude(p *peer, a answer, err error) {
	if err != nil {
		// A peer that has spoken meanwhile is there, though it may not answer.
		if !p.heard || !p.resolved && !p.connected() || errors.Is(err, verbs.ErrNoListener) {
			t.lose(p, err)
		}
		return
	}
	if a.via.closed {
		return
	}
	if p.addr.via != a.via {
		if t.find(p.addr.remote, a.via) != nil {
			t.remove(p) // the other entry serves
			return
		}
		t.move(p, a.via)
	}
	if p.link != nil && p.link.ownLID != a.ownLID {
		t.disconnect(p, errRerouted, false)
	}
	changed := t.identify(p, a.id)
	p.setDestination(a.to)
	if !p.unanswered.IsZero() {
		p.unanswered = time.Now()
	}
	// A peer that answers and then cannot be connected to keeps its backoff.
	if !t.wantsLink(p) || p.fallen || p.link != nil {
		p.backoff = 0
	}
	if t.revive(p); changed {
		t.emit(Changed, p, nil)
	}
}
