package dial

import (
	"context"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A retrier repeats an operation while it fails with a transient error, such as a
// lost route query or a listener's full backlog.
type retrier struct {
	// The backoff starts at first and doubles up to limit. Each wait is a random
	// time between half of the backoff and all of it.
	first, limit time.Duration
	// onRetry, if not nil, is called before each wait.
	onRetry func(err error, delay time.Duration)

	// lastTransient is the latest error that led to a wait, or nil.
	lastTransient error
}

// do calls try until it succeeds, it fails for good, or ctx ends. If ctx ends during
// a wait, the result is ctx's error, labelled with the stage of the last failure.
func (r *retrier) do(ctx context.Context, try func() error) error {
	var current time.Duration
	for {
		err := try()
		if err == nil || ctx.Err() != nil || !verbs.Retryable(err) {
			return err
		}
		r.lastTransient = err
		current = backoff.Next(current, r.first, r.limit)
		delay := backoff.Jitter(current)
		if r.onRetry != nil {
			r.onRetry(err, delay)
		}
		if backoff.Sleep(ctx, delay) != nil {
			return atStageOf(err, ctx.Err())
		}
	}
}
