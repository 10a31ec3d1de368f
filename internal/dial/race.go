package dial

import (
	"context"
	"time"
)

// defaultFallbackDelay is RFC 8305's connection attempt delay.
const defaultFallbackDelay = 250 * time.Millisecond

// race tries the candidates in order, and returns the first connection. Each
// attempt starts when an earlier one fails, or after the fallback delay, and all
// end within the failure timeout. discard closes a connection that came too late.
func race[T any](ctx context.Context, d *dialer, open OpenFunc[T], discard func(T)) (T, error) {
	if len(d.candidates) == 1 {
		return tryInTurn(ctx, d, open) // this needs no goroutine
	}
	timeout := d.Options.Timeout()
	ctx, cancel := withConnectTimeout(ctx, timeout)
	defer cancel()

	type result struct {
		candidate *candidate
		conn      T
		err       error
	}
	results := make(chan result)
	raceOver := make(chan struct{})
	defer close(raceOver)
	start := func(c *candidate) {
		c.err = errLostRace // until the attempt reports otherwise
		snapshot := *c      // only the calling goroutine may touch c
		go func() {
			conn, err := tryCandidate(ctx, d, snapshot, open)
			select {
			case results <- result{c, conn, err}:
			case <-raceOver:
				if err == nil {
					discard(conn)
				}
			}
		}()
	}

	fallback := time.NewTimer(timeout)
	defer fallback.Stop()
	var started, running int
	for {
		// The first attempt starts even if ctx has ended, so that it reports why.
		if started < len(d.candidates) && (ctx.Err() == nil || started == 0) {
			start(&d.candidates[started])
			started++
			running++
			fallback.Reset(d.fallbackDelay())
		}
		if running == 0 {
			var zero T
			return zero, AttemptsError(d.others())
		}
		select {
		case <-fallback.C:
		case r := <-results:
			running--
			r.candidate.err = r.err
			if r.err == nil {
				d.setWinner(r.candidate)
				return r.conn, nil
			}
			d.Tracer.AttemptFailed(r.candidate.attempt())
		}
	}
}

// fallbackDelay returns how long an attempt runs before the next starts beside it.
// The default leaves even the last candidate half of the failure timeout.
func (d *dialer) fallbackDelay() time.Duration {
	if d.FallbackDelay > 0 {
		return d.FallbackDelay
	}
	return min(defaultFallbackDelay, d.Options.Timeout()/2/time.Duration(len(d.candidates)))
}

// tryInTurn tries the candidates one at a time. Each but the last gets half of the
// time that is left. A rejection by the peer's application is final.
func tryInTurn[T any](ctx context.Context, d *dialer, open OpenFunc[T]) (T, error) {
	deadline := time.Now().Add(d.Options.Timeout())
	for i := range d.candidates {
		c := &d.candidates[i]
		allowed := time.Until(deadline)
		if i < len(d.candidates)-1 {
			allowed /= 2
		}
		attemptCtx, cancel := withConnectTimeout(ctx, allowed)
		conn, err := tryCandidate(attemptCtx, d, *c, open)
		cancel()
		c.err = err
		if err == nil {
			d.setWinner(c)
			return conn, nil
		}
		d.Tracer.AttemptFailed(c.attempt())
		if rankOf(err) >= rankRejected {
			break
		}
	}
	var zero T
	return zero, AttemptsError(d.others())
}
