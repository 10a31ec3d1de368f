package dial

import (
	"context"
	"errors"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

const (
	// firstBackoff is the backoff before the first retry of a candidate.
	firstBackoff = 10 * time.Millisecond
	// The backoff grows to at most the failure timeout divided by backoffDivisor.
	backoffDivisor = 16
)

// withConnectTimeout returns a context that bounds attempts.
func withConnectTimeout(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, timeout, connectTimeoutError(timeout))
}

// tryCandidate connects by c, and retries after transient errors until ctx ends.
// ctx comes from withConnectTimeout.
func tryCandidate[T any](ctx context.Context, d *dialer, c candidate, open OpenFunc[T]) (T, error) {
	options := d.Options
	options.Trace = d.Tracer.Stages(c.provider, c.remote)
	r := retrier{
		first: firstBackoff,
		limit: options.Timeout() / backoffDivisor,
		onRetry: func(err error, delay time.Duration) {
			d.Tracer.Retry(Attempt{Provider: c.provider, Addr: c.remote, Err: err}, delay)
		},
	}
	var conn T
	err := r.do(ctx, func() error {
		path, err := d.route(ctx, c)
		if err != nil {
			return err
		}
		conn, err = open(ctx, c.provider, path, options)
		return err
	})
	if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		err = explainInterruption(ctx, err, r.lastTransient)
	}
	return conn, err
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
	return path, verbs.AtStage(verbs.StageAddress, err)
}

// explainInterruption replaces err, which only says that ctx ended, with an error
// that says why. If time ran out during retries, their error is the better reason.
func explainInterruption(ctx context.Context, err, lastTransient error) error {
	//nolint:errorlint // the cause of the caller's context may wrap anything
	timeout, timedOut := context.Cause(ctx).(connectTimeoutError)
	switch {
	case !timedOut:
		return atStageOf(err, &ContextError{Err: ctx.Err()})
	case lastTransient != nil:
		return lastTransient
	}
	return atStageOf(err, timeout)
}
