package multipath

import (
	"context"
	"crypto/hmac"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A Redialer opens a connection's further paths. Calls for one index do not
// overlap.
type Redialer interface {
	// Dial opens a stream for the path with the given index within a time. Each
	// handshake carries a new result of extension.
	Dial(ctx context.Context, index int, within time.Duration, extension func() stream.Extension) (*stream.Conn, error)
	// Replan may choose another route for a path that cannot be dialed.
	Replan(ctx context.Context, index int)
}

// A Plan is what a dialer wants.
type Plan struct {
	// Paths are in order of preference. There are at most MaxPaths.
	Paths    []provider.Path
	Stripe   bool
	Redialer Redialer
}

// Offer returns the extension that proposes the plan on the path with the given
// index.
func (p *Plan) Offer(index int) stream.Extension {
	return stream.Extension{Kind: kindOpen, Token: terms{paths: len(p.Paths), first: index, stripe: p.Stripe}.token()}
}

// Agreed reports whether the peer of s has taken up an offer. After an error, s is
// neither a path nor a plain stream.
func Agreed(s *stream.Conn) (bool, error) {
	e := s.Peer().Extension
	if e.Kind == kindOpen && e.Token[0] != version {
		return false, violation("chose version %d of multipath, which was not offered", e.Token[0])
	}
	return e.Kind == kindOpen, nil
}

// Open returns a connection whose first path is s, on which offer was agreed, and
// begins to dial the others. The peer holds it back until Start.
func (p *Plan) Open(s *stream.Conn, offer stream.Extension, cfg Config) *Conn {
	t, _ := parseTerms(offer) // it is our own
	c := newConn(t, newSecret(offer.Token, s.Peer().Extension.Token), cfg)
	c.redialer = p.Redialer
	for i := range c.slots {
		c.slots[i].info.Path, c.slots[i].repair.hurry = p.Paths[i], make(chan struct{}, 1)
	}
	c.opened = s.Info()
	c.watch(c.opened.Path.Provider)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.attach(&c.slots[t.first], s, 0, nil)
	return c
}

// AwaitPaths waits until each path has joined or has failed to, or until ctx ends.
// If all is set, the first failure ends the wait. It returns the index of a path
// that is missing, with its error if it has one yet, or -1.
func (c *Conn) AwaitPaths(ctx context.Context, all bool) (missing int, err error) {
	defer c.wakeWhen(ctx)()
	c.mu.Lock()
	defer c.mu.Unlock()
	for ; ; c.changed.Wait() {
		unsettled := false
		missing, err = -1, nil
		for i := range c.slots {
			if s := &c.slots[i]; s.path == nil {
				if unsettled = unsettled || s.err == nil; err == nil {
					missing, err = i, s.err
				}
			}
		}
		if !unsettled || all && err != nil || c.err != nil || ctx.Err() != nil {
			return missing, err
		}
	}
}

// Start hands the connection to the peer's Accept.
func (c *Conn) Start() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	err := c.err
	c.start()
	c.flush()
	return err
}

// A repair is the dialing of one slot.
type repair struct {
	running bool
	backoff time.Duration
	hurry   chan struct{} // cuts a backoff short
	refused bool          // the last answer was that there is no such connection
}

func (c *Conn) needsRepair(s *slot) bool {
	p := s.path
	return c.err == nil && (p == nil || p.suspect.raised && time.Since(p.suspect.since) >= c.part(redialAfter, 8))
}

// considerRepair has s dialed, if it needs that and this end is the dialer.
func (c *Conn) considerRepair(s *slot, hurry bool) {
	switch r := &s.repair; {
	case c.redialer == nil:
	case !r.running && c.needsRepair(s):
		r.running = true
		c.workers.Go(func() { c.runRepair(s) })
	case r.running && hurry:
		select {
		case r.hurry <- struct{}{}:
		default:
		}
	}
}

func (c *Conn) runRepair(s *slot) {
	c.mu.Lock()
	defer c.mu.Unlock()
	r := &s.repair
	defer func() { r.running = false }()
	for c.backOff(s); c.needsRepair(s); c.backOff(s) {
		within := c.config.Timeout / 4
		if !c.started {
			within *= 2
		}
		c.mu.Unlock()
		l, err := c.dial(s, within)
		c.mu.Lock()
		r.refused = stream.Refused(err) == stream.ErrJoin
		switch {
		case err == nil && c.err != nil:
			c.workers.Go(l.Abort)
		case err == nil:
			c.attach(s, l, proofLen, nil)
		default:
			c.repairFailed(s, err)
		}
	}
}

// backOff waits before s is dialed, if it is to be. The wait keeps growing until
// a path has lasted, and is short while the connection depends on it.
func (c *Conn) backOff(s *slot) {
	if !c.needsRepair(s) {
		return
	}
	r := &s.repair
	delay := r.backoff
	if r.backoff = c.part(max(2*delay, firstBackoff), 2); c.active == nil {
		delay = c.part(delay, 16)
	}
	if r.backoff = min(r.backoff, maxBackoff); delay == 0 {
		return
	}
	c.mu.Unlock()
	defer c.mu.Lock()
	select {
	case <-time.After(delay/2 + rand.N(delay/2)):
	case <-r.hurry:
	case <-c.ctx.Done():
	}
}

func (c *Conn) repairFailed(s *slot, err error) {
	if !c.needsRepair(s) {
		return
	}
	s.err = err
	c.changed.Broadcast()
	forgotten := true
	for i := range c.slots {
		forgotten = forgotten && c.slots[i].repair.refused
	}
	if forgotten && c.active == nil {
		c.fail(fmt.Errorf("%w: it no longer knows the connection", verbs.ErrPeerLost))
	}
	// Looking for routes is slow, and finds none while nothing works.
	if c.started && c.err == nil && (c.active != nil || errors.Is(err, verbs.ErrStalePath)) {
		c.mu.Unlock()
		defer c.mu.Lock()
		c.redialer.Replan(c.ctx, s.index)
	}
}

// dial returns a new stream for s, on which both ends have proved the secret.
func (c *Conn) dial(s *slot, within time.Duration) (link, error) {
	var request token
	l, err := c.redialer.Dial(c.ctx, s.index, within, func() stream.Extension {
		s.joins++ // at this end it is the repair's alone
		request = c.secret.joinToken(s.index, s.joins)
		return stream.Extension{Kind: kindJoin, Token: request}
	})
	if err != nil {
		return nil, err
	}
	ours, theirs := c.secret.proofs(request, l.Peer().Extension.Token)
	if l.Peer().Extension.Kind != kindJoin {
		err = fmt.Errorf("%w: another listener answers on this path", verbs.ErrProtocol)
	} else if _, err = l.Write(ours); err == nil {
		err = expectProof(c.ctx, l, theirs, within)
	}
	if err != nil {
		l.Abort()
		return nil, verbs.AtStage(verbs.StageConnect, err)
	}
	c.watch(l.Info().Path.Provider)
	return l, nil
}

// expectProof reads the first bytes of a path, which must be want.
func expectProof(ctx context.Context, l link, want []byte, within time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, within)
	defer cancel()
	stop := context.AfterFunc(ctx, l.Abort)
	got := make([]byte, len(want))
	_, err := io.ReadFull(l, got)
	switch {
	case !stop():
		return fmt.Errorf("%w: no proof of the connection's secret came", verbs.ErrUnreachable)
	case err != nil && err != io.EOF && err != io.ErrUnexpectedEOF:
		return err
	case err != nil || !hmac.Equal(got, want):
		return violation("does not know the connection's secret")
	}
	return nil
}
