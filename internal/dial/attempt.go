package dial

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/gate"
	"github.com/rdmaconn/rdmaconn/provider"
)

const (
	// firstBackoff is the backoff before the first retry of a candidate.
	firstBackoff = 10 * time.Millisecond
	// The backoff grows to at most the failure timeout divided by backoffDivisor.
	backoffDivisor = 16
)

// An attempt is the use of one candidate, including its retries.
type attempt struct {
	candidate // a copy, since only the dial's goroutine may touch the list
	*progress
	kind    gate.Kind
	timeout *connectTimeout
	ctx     context.Context
	// cancel ends the attempt. Its cause is a connectTimeoutError or a *ContextError,
	// unless the outcome no longer matters.
	cancel context.CancelCauseFunc
	// checking means that the host checks have begun. It belongs to the goroutine
	// that decides about the attempt.
	checking bool
	hangUps  int // the tries that were closed unanswered, if the dial may fall back to plain TCP
}

// newAttempt returns an attempt that signals changed, if not nil, as it progresses.
func (d *dialer) newAttempt(ctx context.Context, c candidate, t *connectTimeout, changed chan<- struct{}) *attempt {
	a := &attempt{candidate: c, kind: d.kind, timeout: t}
	a.progress = &progress{changed: changed, current: status{admitted: time.Now()}}
	a.ctx, a.cancel = context.WithCancelCause(ctx)
	return a
}

// tryPath connects along path within the given time. Of cfg it uses Options and Tracer.
func tryPath[T any](
	ctx context.Context, cfg Config, kind gate.Kind, path provider.Path, within time.Duration, open OpenFunc[T],
) (T, error) {
	ctx, timeout := withConnectTimeout(ctx, within)
	defer timeout.stop()
	d := &dialer{Config: cfg, kind: kind}
	c := candidate{provider: path.Provider.(verbs.Provider), remote: path.Remote, path: &path}
	return tryCandidate(d, d.newAttempt(ctx, c, timeout, nil), open)
}

// tryCandidate makes the attempt, and retries after transient errors until its
// context ends.
func tryCandidate[T any](d *dialer, a *attempt, open OpenFunc[T]) (T, error) {
	defer a.cancel(nil)
	a.timeout.addHost(a.remote.Addr())
	r := retrier{
		first: firstBackoff,
		limit: d.Options.Timeout() / backoffDivisor,
		onRetry: func(err error, delay time.Duration) {
			a.noteRetry(err)
			d.Tracer.Retry(Attempt{Provider: a.provider, Addr: a.remote, Err: err}, delay)
		},
	}
	if a.kind == gate.Probe {
		r.first, r.limit = firstProbeBackoff, maxProbeBackoff
	}
	var conn T
	err := r.do(a.ctx, func() error {
		path, err := d.route(a.ctx, a.candidate)
		if err != nil {
			return err
		}
		if d.Connecting != nil && d.claim == nil && a.kind != gate.Join {
			d.Connecting(a.remote)
		}
		if err := d.askControl(a); err != nil {
			return err
		}
		a.update(func(s *status) { s.path = path })
		turn, err := a.takeTurn(d, r.lastTransient == nil)
		if err != nil {
			return err
		}
		defer func() { turn.Leave(err) }() // open may run the caller's code, which may panic
		err = d.watchForPlain(a, func() (err error) {
			conn, err = open(a.ctx, a.provider, path, a.options(d, path))
			return err
		})
		if err == nil || isRejectionByHost(err) {
			recentAnswers.Put(routeOf(a.provider, path), struct{}{})
		}
		return err
	})
	err = verbs.ExplainShortage(explainInterruption(a.ctx, err, r.lastTransient))
	return conn, withContact(err, a.status().contact)
}

// route returns c's planned path, or else the one that the system would choose.
func (d *dialer) route(ctx context.Context, c candidate) (provider.Path, error) {
	if c.path != nil {
		return *c.path, nil
	}
	path, err := c.provider.Route(ctx, verbs.Query{Local: d.Source, Remote: c.remote, Class: d.Options.Class})
	if errors.Is(err, verbs.ErrNoDevice) {
		return path, err
	}
	if err == nil && d.Options.Control != nil && c.provider.Traits().OverTCP {
		// Control may give the socket another route, so the source address is left to the system.
		path = provider.Path{Provider: path.Provider, Local: d.Source, Remote: path.Remote}
	}
	return path, verbs.AtStage(verbs.StageAddress, err)
}

// takeTurn waits for room at the peer's gate. Only the wait of the first try extends
// the timeout, or a listener that stays busy would keep the dial going for ever.
func (a *attempt) takeTurn(d *dialer, firstTry bool) (*gate.Turn, error) {
	path := a.status().path
	if !firstTry {
		turn, err := gate.Reenter(a.ctx, path, a.kind, d.Options.Timeout())
		return turn, verbs.AtStage(verbs.StageConnect, err)
	}
	waited := false
	turn, err := gate.Enter(a.ctx, path, a.kind, d.Options.Timeout(), func() {
		waited = true
		a.timeout.beginWait(a)
		a.update(func(s *status) { s.phase = queued })
	})
	if waited {
		a.timeout.endWait(a)
	}
	if err != nil || !waited {
		return turn, verbs.AtStage(verbs.StageConnect, err)
	}
	if failure := d.recentFailure(&a.candidate); failure != nil && !a.demoted && !a.last {
		// The dials ahead found that this candidate does not work.
		turn.Leave(failure)
		return nil, failure
	}
	a.update(func(s *status) {
		s.phase = resolving
		s.admitted = time.Now()
	})
	return turn, nil
}

// options returns the options for one try along path, with the hooks that follow it.
func (a *attempt) options(d *dialer, path provider.Path) verbs.Options {
	p := a.progress // the hooks outlive the dial, so they must not refer to a
	route := routeOf(a.provider, path)
	options := d.Options
	options.Trace = p.followStages(d.Tracer.Stages(a.provider, a.remote))
	options.PortOpen = func(netip.AddrPort) {
		recentAnswers.Put(route, struct{}{})
		p.portOpened()
	}
	return options
}

// noteRetry records what the transient error of a try shows.
func (a *attempt) noteRetry(err error) {
	a.update(func(s *status) {
		s.phase = resolving
		switch {
		case errors.Is(err, verbs.ErrBusy):
			s.contact = listenerBusy
		case errors.Is(err, verbs.ErrProtocol):
			s.protocolErrors++
			if s.protocolErrors == maxProtocolErrors {
				s.failing = time.Now()
			}
		}
	})
}

// interruption returns the error that says why ctx has ended: a connectTimeoutError,
// a *plainServerError, or else a *ContextError.
func interruption(ctx context.Context) error {
	switch cause := context.Cause(ctx); cause.(type) { //nolint:errorlint // the caller's cause may wrap anything
	case connectTimeoutError, *plainServerError, *ContextError:
		return cause
	}
	return &ContextError{Err: ctx.Err()}
}

// explainInterruption replaces an error that only says that ctx ended with one that
// says why. If time ran out during retries, their error is the better reason.
func explainInterruption(ctx context.Context, err, lastTransient error) error {
	if ctx.Err() == nil || (!errors.Is(err, ctx.Err()) && !errors.Is(err, context.Cause(ctx))) {
		return err
	}
	why := interruption(ctx)
	switch {
	case lastTransient != nil && rankOf(why) != rankContext:
		return lastTransient
	case errors.Is(lastTransient, verbs.ErrBusy):
		why = fmt.Errorf("%w while %s", why, verbs.ErrBusy.Error())
	}
	return atStageOf(err, verbs.KeepDetail(err, why))
}
