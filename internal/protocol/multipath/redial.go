package multipath

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/base/wakeup"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/liveness"
)

// A Redialer opens the streams of a connection, except for the first. Calls for one
// index do not overlap, and are made with no lock held.
type Redialer interface {
	// Dial opens a stream for the path with the given index, within the timeout.
	// Each handshake carries a new result of extension.
	Dial(ctx context.Context, index int, timeout time.Duration, extension func() stream.Extension) (*stream.Conn, error)
	// Replan may choose another route for a path that cannot be dialed.
	Replan(ctx context.Context, index int)
}

// redialState is the part of a slot that dials it, the first time or again.
type redialState struct {
	running     bool          // a goroutine is in runRedial
	backoff     time.Duration // the wait before the next dial
	skipBackoff chan struct{} // ends that wait early
	refused     bool          // the listener's last answer was that it has no such connection
	cancelDial  func()        // ends a dial whose handshake has not begun, or is nil
	turn        *turn         // the turn that the slot holds or awaits, or nil
	lastResult  dialResult
}

// needsRedial reports whether s has no subflow, or one that is suspect and has long
// been silent. An untested one is replaced only when its path works for new subflows alone.
func (c *Conn) needsRedial(s *slot) bool {
	if c.err != nil {
		return false
	}
	sf := s.subflow
	switch {
	case sf == nil:
		return true
	case sf.untested():
		return s.path.lastFailure().expired && s.path.failed.Load()
	case sf.suspect():
		now := time.Now()
		return !now.Before(c.redialDeadline(sf, now))
	}
	return false
}

// redialIfNeeded starts to dial s, if it needs that and this end is the dialer. If
// s is already being dialed, urgent ends the backoff. A needless dial is stopped.
func (c *Conn) redialIfNeeded(s *slot, urgent bool) {
	if c.redialer == nil {
		return
	}
	r := &s.redial
	switch {
	case !r.running && c.needsRedial(s):
		r.running = true
		c.workers.Go(func() { c.runRedial(s) })
	case r.cancelDial != nil && !c.needsRedial(s):
		// The dial is still waiting for its turn, and would replace a subflow that works.
		r.cancelDial()
	case urgent && r.turn != nil:
		r.turn.hurry(c.active == nil)
	case urgent && r.running:
		wakeup.Send(r.skipBackoff)
		if r.lastResult == dialFailed && s.path != nil {
			wakeup.Send(s.path.dials.skipBackoff)
		}
	}
}

// runRedial dials s for as long as it needs that. It takes c.mu.
func (c *Conn) runRedial(s *slot) {
	c.mu.Lock()
	defer c.mu.Unlock()
	r := &s.redial
	defer func() { r.running = false }()
	for c.needsRedial(s) {
		ctx, cancel := context.WithCancel(c.ctx)
		r.cancelDial = cancel
		c.awaitTurnMayUnlock(ctx, s)
		result, err := c.dialSlotMayUnlock(ctx, s)
		cancel()
		r.cancelDial = nil
		r.lastResult = result
		if r.turn != nil {
			r.turn.end(result)
			r.turn = nil
		}
		if err != nil && result != dialAbandoned {
			c.redialFailedMayUnlock(s, err)
		}
	}
}

// awaitTurnMayUnlock waits until s may be dialed, or until ctx ends.
func (c *Conn) awaitTurnMayUnlock(ctx context.Context, s *slot) {
	r := &s.redial
	// After a failure the path has the backoff. The slot's own keeps growing until a
	// subflow has lasted through its hold-down.
	if r.lastResult != dialFailed || !c.started {
		delay := r.backoff
		r.backoff = backoff.Next(delay, firstBackoff, c.capToTimeoutFraction(maxBackoff, 2))
		c.backOffMayUnlock(ctx, delay, r.skipBackoff)
	}
	if ctx.Err() != nil || !c.started { // a connection that is being opened does not wait
		return
	}
	if s.path == nil {
		c.enterPath(s)
	}
	t := s.path.requestTurn(s.roundTrip, c.active == nil)
	r.turn = t
	c.mu.Unlock()
	select {
	case <-t.granted:
	case <-ctx.Done():
	}
	c.mu.Lock()
	if ctx.Err() != nil || !c.needsRedial(s) {
		return
	}
	c.backOffMayUnlock(ctx, t.backoff, t.path.dials.skipBackoff)
	// Another connection's dial has shown what this one's own failure would have.
	if t.replan && r.lastResult != dialFailed && c.active != nil {
		c.replanMayUnlock(ctx, s)
	}
}

// dialSlotMayUnlock dials s once, if it still needs that.
func (c *Conn) dialSlotMayUnlock(ctx context.Context, s *slot) (dialResult, error) {
	if ctx.Err() != nil || !c.needsRedial(s) {
		return dialAbandoned, ctx.Err()
	}
	dialTimeout, proofTimeout := c.joinTimeouts()
	c.mu.Unlock()
	st, err := c.dialJoin(ctx, s, dialTimeout, proofTimeout)
	c.mu.Lock()
	s.redial.refused = stream.Refused(err) == stream.ErrJoin
	_, rejected := errors.AsType[*verbs.RejectError](err)
	switch {
	case err != nil && ctx.Err() != nil:
		return dialAbandoned, err
	case s.redial.refused, rejected && c.active == nil:
		// A connection with no path left learns from a refusal whether its peer has gone.
		return dialAnswered, err
	case err != nil:
		return dialFailed, err
	case c.err != nil:
		c.workers.Go(st.Abort)
		return dialAbandoned, c.err
	}
	dialed := s.path
	c.attachMayUnlock(s, st, proofLen, nil)
	if s.path != dialed {
		return dialRerouted, nil
	}
	return dialAnswered, nil
}

// joinTimeouts returns how long a dial may take, and the proofs after it.
//
// The listener drops the path's old subflow as soon as it has the dialer's proof, so
// giving up on its answer would lose both. The new stream fails by itself if the path does.
func (c *Conn) joinTimeouts() (dial, proof time.Duration) {
	if !c.started {
		timeout := c.config.Timeout / 8 * 7 // a failure may fail the whole dial
		return timeout, timeout
	}
	return c.limitWait(maxWait, 4, joinRoundTrips*c.roundTrip()), liveness.StallLimit(c.config.Timeout)
}

// backOffMayUnlock waits before a dial. The wait is kept short while no subflow works.
func (c *Conn) backOffMayUnlock(ctx context.Context, delay time.Duration, skip <-chan struct{}) {
	if c.active == nil {
		delay = c.capToTimeoutFraction(delay, 16)
	}
	if delay == 0 {
		return
	}
	c.mu.Unlock()
	defer c.mu.Lock()
	select {
	case <-time.After(backoff.Jitter(delay)):
	case <-skip:
	case <-ctx.Done():
	}
}

// redialFailedMayUnlock records why a dial of s failed, and may look for another route.
func (c *Conn) redialFailedMayUnlock(s *slot, err error) {
	if !c.needsRedial(s) {
		return
	}
	s.err = err
	c.recordFailedDial(s, err)
	c.changed.Broadcast()
	if c.active == nil && c.refusedOnAllPaths() {
		c.fail(fmt.Errorf("%w: it no longer knows the connection", verbs.ErrPeerLost))
	}
	// Looking for routes is slow, and usually finds none while no path works.
	if c.started && c.err == nil && (c.active != nil || errors.Is(err, verbs.ErrStalePath)) {
		c.replanMayUnlock(c.ctx, s)
	}
}

func (c *Conn) replanMayUnlock(ctx context.Context, s *slot) {
	c.mu.Unlock()
	defer c.mu.Lock()
	ctx, cancel := context.WithTimeout(ctx, maxWait)
	defer cancel()
	c.redialer.Replan(ctx, s.index)
}

func (c *Conn) refusedOnAllPaths() bool {
	for i := range c.slots {
		if !c.slots[i].redial.refused {
			return false
		}
	}
	return true
}

// dialJoin returns a new stream for s, on which both ends have proved that they
// know the secret. It is called without c.mu.
func (c *Conn) dialJoin(
	ctx context.Context, s *slot, dialTimeout, proofTimeout time.Duration,
) (nonblockingStream, error) {
	var request token
	st, err := c.redialer.Dial(ctx, s.index, dialTimeout, func() stream.Extension {
		c.mu.Lock()
		defer c.mu.Unlock()
		s.redial.cancelDial = nil // a handshake that has begun is left to finish
		s.joinNumber++
		request = c.secret.joinToken(s.index, s.joinNumber)
		return stream.Extension{Kind: kindJoin, Token: request}
	})
	if err != nil {
		return nil, err
	}
	if err := c.exchangeProofs(st, request, proofTimeout); err != nil {
		st.Abort()
		return nil, verbs.AtStage(verbs.StageConnect, err)
	}
	c.watchProvider(st.Info().Path.Provider)
	return st, nil
}

// exchangeProofs answers the listener's challenge, and checks the listener's proof.
// It is called without c.mu.
func (c *Conn) exchangeProofs(st *stream.Conn, request token, timeout time.Duration) error {
	challenge := st.Peer().Extension
	if challenge.Kind != kindJoin {
		return fmt.Errorf("%w: another listener answers on this path", verbs.ErrProtocol)
	}
	dialerProof, listenerProof := c.secret.proofs(request, challenge.Token)
	if _, err := st.Write(dialerProof); err != nil {
		return err
	}
	return expectProof(c.ctx, st, listenerProof, timeout)
}
