package dial

import (
	"context"
	"errors"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/instant"
)

// Final marks an error of an [OpenFunc] as the caller's own, which no other candidate
// would avoid. [InTurn] then tries no more of them.
func Final(err error) error { return finalError{err} }

type finalError struct{ error }

// tryInTurn tries the candidates one at a time, on the calling goroutine. A rejection by
// the peer's application is final.
func tryInTurn[T any](ctx context.Context, d *dialer, open OpenFunc[T]) (T, error) {
	ctx, timeout := withConnectTimeout(ctx, d.Options.Timeout()-d.waited)
	defer timeout.stop()
	for i := 0; i < len(d.candidates) && ctx.Err() == nil; i++ {
		c := &d.candidates[i]
		changed := make(chan struct{}, 1)
		a := d.newAttempt(ctx, *c, timeout, changed)
		if len(d.candidates) > 1 || d.claim != nil {
			isElsewhere := func(next *candidate) bool { return next.index > i && next.remote != c.remote }
			go d.supervise(a, changed, d.refusalFor(c), d.anyCandidate(isElsewhere))
		}
		conn, err := tryCandidate(d, a, open)
		if err == nil {
			d.setWinner(c, timeout)
			return conn, nil
		}
		final, isFinal := errors.AsType[finalError](err)
		if isFinal {
			err = final.error
		}
		d.attemptFailed(a, err)
		if isFinal || rankOf(err) >= rankRejected {
			break
		}
	}
	var zero T
	return zero, d.allFailed(ctx)
}

// supervise gives a up when its share of the time is over, or it is hopeless.
// otherAddress means that a later candidate has another address.
func (d *dialer) supervise(a *attempt, changed <-chan struct{}, r refusal, otherAddress bool) {
	timer := time.NewTimer(time.Until(never))
	defer timer.Stop()
	for {
		if !a.last || !r.at.IsZero() {
			a.startChecks(d.Options, r.roundTrip)
		}
		left := time.Until(instant.Earlier(a.shareEnd(otherAddress), d.hopelessTime(a, r)))
		if left <= 0 {
			a.giveUp()
			return
		}
		timer.Reset(left)
		select {
		case <-timer.C:
		case <-changed:
		case <-a.ctx.Done():
			return
		}
	}
}

// shareEnd returns when an attempt that runs alone has to make way for the next. A silent
// one gets half of the time that is left. One that may be with a slow listener gets more.
func (a *attempt) shareEnd(otherAddress bool) time.Time {
	s := a.status()
	onlyFallbacksLeft := !a.isSoftware() && !otherAddress
	switch {
	case a.last || s.contact == listenerBusy:
		return never
	case s.protocolErrors >= maxProtocolErrors:
		return s.failing
	case s.phase == queued:
		return a.queueStallTime()
	case s.phase == preparing, s.contact != noContact && onlyFallbacksLeft:
		return never
	}
	half := a.timeout.halfway(instant.Later(s.admitted, s.sent))
	if deadline, ok := a.ctx.Deadline(); ok && s.isFailing() {
		// The caller may not wait that long, and the host checks have failed.
		return instant.Earlier(half, s.sent.Add(deadline.Sub(s.sent)/2))
	}
	cannotTell := onlyFallbacksLeft && !s.sent.IsZero() && !a.provider.Traits().HostRefuses
	if s.contact != noContact || cannotTell {
		return instant.Later(half, a.timeout.lastChance())
	}
	return half
}
