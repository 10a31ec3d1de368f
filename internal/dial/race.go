package dial

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/instant"
)

// race tries the candidates in order, and lets their attempts overlap as the rules in
// evidence.go allow. It returns the best connection, and closes any other with discard.
func race[T any](ctx context.Context, d *dialer, open OpenFunc[T], discard func(T)) (T, error) {
	if len(d.candidates) == 1 {
		return tryInTurn(ctx, d, open) // this needs no goroutine
	}
	r := &racer[T]{
		dialer:         d,
		open:           open,
		discard:        discard,
		callerDeadline: never,
		results:        make(chan result[T]),
		changed:        make(chan struct{}, 1),
		over:           make(chan struct{}),
	}
	if deadline, ok := ctx.Deadline(); ok {
		r.callerDeadline = deadline
	}
	ctx, r.timeout = withConnectTimeout(ctx, d.Options.Timeout()-d.waited)
	defer r.timeout.stop()
	defer close(r.over)

	r.run(ctx)
	if r.best == nil {
		var zero T
		return zero, d.allFailed(ctx)
	}
	r.finish()
	return r.best.conn, nil
}

// A racer is the state of one race. Only the dial's goroutine changes it.
type racer[T any] struct {
	*dialer
	open           OpenFunc[T]
	discard        func(T)
	timeout        *connectTimeout
	callerDeadline time.Time

	results chan result[T]
	changed chan struct{} // the status of an attempt has changed
	over    chan struct{}

	running []*runner
	// latest is the attempt that started last, or nil if any has ended since.
	latest *runner
	// best is the best connection so far, or nil.
	best *result[T]
}

// A runner is an attempt in a race.
type runner struct {
	*attempt
	// detach, if not nil, lets the attempt outlive the dial. It fails if the dial's
	// context has ended.
	detach func() bool
	// outrun is set before the race is over, and means that the attempt carries on.
	outrun bool
}

type result[T any] struct {
	*runner
	conn T
	err  error
	at   time.Time
}

// run returns when r.best is the winner, or every attempt has failed.
func (r *racer[T]) run(ctx context.Context) {
	timer := time.NewTimer(time.Until(never))
	defer timer.Stop()
	for {
		r.dropPrematureConn()
		var wake time.Time
		if r.best != nil {
			wake = r.decisionTime()
			if !wake.After(time.Now()) {
				return
			}
		} else {
			wake = r.startDue(ctx)
			if len(r.running) == 0 {
				return
			}
		}
		timer.Reset(time.Until(instant.Earlier(wake, r.superviseRunning())))
		select {
		case <-timer.C:
		case <-r.changed:
		case res := <-r.results:
			r.record(res)
		}
	}
}

// startDue starts the attempts whose time has come, and returns when the next is due.
func (r *racer[T]) startDue(ctx context.Context) (next time.Time) {
	next = never
	for i := range r.candidates {
		c := &r.candidates[i]
		if c.started || ctx.Err() != nil {
			continue
		}
		at := instant.Later(r.staggerTime(c), r.evidenceTime(c))
		if at.After(time.Now()) {
			next = instant.Earlier(next, at)
		} else {
			r.start(ctx, c)
		}
	}
	return next
}

// staggerTime returns when RFC 8305 lets c start: a delay after the latest attempt
// began, or as soon as one fails.
func (r *racer[T]) staggerTime(c *candidate) time.Time {
	if r.latest == nil || r.needsEvidence(&r.latest.candidate, c) {
		return time.Time{}
	}
	s := r.latest.status()
	if s.phase == queued {
		return r.latest.queueStallTime()
	}
	return s.admitted.Add(r.fallbackDelay())
}

// evidenceTime returns when all the running attempts that outrank c let it start.
func (r *racer[T]) evidenceTime(c *candidate) (at time.Time) {
	for _, a := range r.running {
		if r.needsEvidence(&a.candidate, c) {
			at = instant.Later(at, r.fallbackTime(a.attempt, c, r.callerDeadline))
		}
	}
	return at
}

func (r *racer[T]) start(ctx context.Context, c *candidate) {
	c.started = true
	c.err = errLostRace // until the attempt reports otherwise
	a := new(runner)
	if r.remembers() && !c.isSoftware() && r.anyCandidate(c.outranks) {
		// If software outruns an adapter, later dials need to know how this ended.
		a.attempt = r.newAttempt(r.valuesForControl(ctx), *c, r.timeout, r.changed)
		a.detach = context.AfterFunc(ctx, func() { a.cancel(interruption(ctx)) })
	} else {
		a.attempt = r.newAttempt(ctx, *c, r.timeout, r.changed)
	}
	r.running = append(r.running, a)
	r.latest = a
	go func() {
		conn, err := tryCandidate(r.dialer, a.attempt, r.open)
		select {
		case r.results <- result[T]{a, conn, err, time.Now()}:
		case <-r.over:
			if a.outrun {
				r.endOutrun(a.attempt, err)
			}
			if err == nil {
				r.discard(conn)
			}
		}
	}()
}

// superviseRunning checks the hosts of the attempts that a decision depends on, and gives
// up those that are hopeless. It returns when it has to be called again.
func (r *racer[T]) superviseRunning() (next time.Time) {
	next = never
	for _, a := range r.running {
		refusal := r.refusalFor(&a.candidate)
		holdsBack := func(c *candidate) bool { return r.needsEvidence(&a.candidate, c) }
		if !refusal.at.IsZero() || r.anyCandidate(holdsBack) {
			a.startChecks(r.Options, refusal.roundTrip)
		}
		if at := r.hopelessTime(a.attempt, refusal); at.After(time.Now()) {
			next = instant.Earlier(next, at)
		} else {
			a.giveUp()
		}
	}
	return next
}

// record notes how an attempt ended.
func (r *racer[T]) record(res result[T]) {
	r.running = slices.DeleteFunc(r.running, func(a *runner) bool { return a == res.runner })
	r.latest = nil
	if res.detach != nil {
		res.detach()
	}
	switch {
	case res.err != nil:
		r.attemptFailed(res.attempt, res.err)
	case r.best == nil:
		r.best = &res
	case res.index < r.best.index:
		r.discard(r.best.conn)
		r.best = &res
	default:
		r.discard(res.conn)
	}
}

// dropPrematureConn closes the best connection if a better attempt has reached the peer
// since that one started. To keep it in reserve would outlast the listener's patience.
func (r *racer[T]) dropPrematureConn() {
	if r.best == nil || !r.evidenceTime(&r.best.candidate).After(time.Now()) {
		return
	}
	r.candidates[r.best.index].started = false
	r.discard(r.best.conn)
	r.best = nil
}

// decisionTime returns when the best connection wins. A better attempt gets twice as long
// as that connection took, since what delayed the one may have delayed the other.
func (r *racer[T]) decisionTime() time.Time {
	best := r.best
	isBetter := func(a *runner) bool { return r.needsEvidence(&a.candidate, &best.candidate) }
	if !slices.ContainsFunc(r.running, isBetter) {
		return best.at
	}
	took := best.at.Sub(best.status().admitted)
	left := instant.Earlier(r.timeout.deadline(), r.callerDeadline).Sub(best.at)
	return best.at.Add(min(2*took, left/2))
}

// finish makes the best connection the winner, and notes what the race showed of the
// attempts that it outran.
func (r *racer[T]) finish() {
	winner := &r.candidates[r.best.index]
	for _, a := range r.running {
		c := &r.candidates[a.index]
		c.doesNotWork = r.losingIsEvidence(a.attempt, winner)
		if s := a.status(); c.doesNotWork && s.isFailing() {
			c.err = fmt.Errorf("%w, after this one had no usable answer for %v",
				errLostRace, time.Since(s.sent).Round(time.Millisecond))
		}
		if a.detach != nil && c.outranks(winner) && a.detach() {
			a.outrun = r.beginOutrun(a.attempt)
		}
	}
	r.setWinner(winner, r.timeout)
}

// losingIsEvidence reports whether later dials should put a last for having lost.
func (d *dialer) losingIsEvidence(a *attempt, winner *candidate) bool {
	s := a.status()
	switch {
	case s.isFailing():
		return true
	case isLocal(a.provider) && s.contact == portOpen:
		return true // the TCP port may be another program's, beside a listener on an adapter
	case s.contact != noContact || s.phase == queued:
		return false
	case d.needsEvidence(&a.candidate, winner):
		// Where the host can be checked, only the checks count.
		return !s.sent.IsZero() && !a.provider.Traits().HostRefuses
	}
	return true
}
