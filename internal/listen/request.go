package listen

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// maxCreating is how many queue pairs a listener makes at once for new streams. The
// other requests wait in order, so that an overloaded listener finishes some handshakes
// soon and not all of them late.
const maxCreating = 8

var errOverloaded = fmt.Errorf("%w: requests arrive faster than it can make queue pairs", verbs.ErrBusy)

// A waitingRequest is a request whose NewQP waits while the listener is overloaded or
// has no free descriptor. If it has to give up, the error matches verbs.ErrBusy.
type waitingRequest struct {
	verbs.Request
	ctx   context.Context
	began time.Time
	// giveUp leaves the handshake time to finish, or the dialer time to try again.
	giveUp time.Time
	// creating, if not nil, holds one value for each queue pair that is being made.
	creating chan struct{}
	// onShortage is called before each wait for a descriptor.
	onShortage func(err error, delay time.Duration)
}

// NewQP implements verbs.Request.
func (r *waitingRequest) NewQP(cfg verbs.QPConfig) (verbs.QP, error) {
	if r.creating != nil {
		if !acquire(r.ctx, r.creating, time.Until(r.giveUp)) {
			return nil, errOverloaded
		}
		defer func() { <-r.creating }()
	}
	var delay time.Duration
	for {
		qp, err := r.Request.NewQP(cfg)
		errno := verbs.DescriptorShortage(err)
		if errno == nil {
			return qp, err
		}
		delay = verbs.NextShortageDelay(delay)
		r.onShortage(os.NewSyscallError("accept", errno), delay)
		if time.Until(r.giveUp) < delay {
			return nil, fmt.Errorf("%w: %w (see ulimit -n)", verbs.ErrBusy, err)
		}
		if backoff.Sleep(r.ctx, delay) != nil {
			return nil, r.ctx.Err()
		}
	}
}

// acquire puts a value into slots. If that is full it waits its turn, until ctx ends
// and for at most wait. It reports whether it succeeded.
func acquire(ctx context.Context, slots chan<- struct{}, wait time.Duration) bool {
	if tryAcquire(slots) {
		return true
	}
	select {
	case slots <- struct{}{}:
		return true
	case <-time.After(wait):
	case <-ctx.Done():
	}
	return false
}

func tryAcquire(slots chan<- struct{}) bool {
	select {
	case slots <- struct{}{}:
		return true
	default:
		return false
	}
}
