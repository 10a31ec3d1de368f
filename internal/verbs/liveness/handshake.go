package liveness

import (
	"context"
	"errors"
	"math"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/cache"
)

// A handshake has no path yet, and a host that is heard may still have a listener that
// never answers. So a handshake gets more time only while congestion explains its delay.

// congested holds, for each host, when it was last heard on a connection that was losing
// many of its packets.
var congested cache.Cache[netip.Addr, time.Time]

// ReportCongestion records that host was heard at the given time, on a connection that is
// losing many of its packets.
func ReportCongestion(host netip.Addr, heard time.Time) {
	if known, _ := congested.Get(host, time.Hour); heard.After(known) {
		congested.Put(host, heard)
	}
}

// HeardInCongestion returns the latest time reported for host, if the report is less than
// limit old, and otherwise zero.
func HeardInCongestion(host netip.Addr, limit time.Duration) time.Time {
	heard, _ := congested.Get(host, limit)
	return heard
}

// HandshakeDeadline returns when to give up on a handshake with host that began at the
// given time. That is after limit, unless the host has since been heard in congestion.
// It is never after the stall limit.
func HandshakeDeadline(host netip.Addr, began time.Time, limit time.Duration) time.Time {
	extension := max(HeardInCongestion(host, limit).Sub(began), 0)
	return began.Add(limit + min(extension, StallLimit(limit)-limit))
}

// WithHandshakeDeadline returns a context that ends at the [HandshakeDeadline], with the
// error context.DeadlineExceeded.
func WithHandshakeDeadline(
	parent context.Context, host netip.Addr, began time.Time, limit time.Duration,
) (context.Context, context.CancelFunc) {
	return withMovingDeadline(parent, func() time.Time { return HandshakeDeadline(host, began, limit) })
}

// withMovingDeadline returns a context that ends at the time that deadline returns, which
// may grow later between calls.
func withMovingDeadline(parent context.Context, deadline func() time.Time) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(parent)
	// The runtime may keep a stopped timer until it would have fired. So the timer reaches
	// the context, and the caller's values, only through a pointer that is then cleared.
	var expire atomic.Pointer[context.CancelCauseFunc]
	expire.Store(&cancel)
	var timer *time.Timer
	check := func() {
		cancel := expire.Load()
		if cancel == nil {
			return
		}
		if left := time.Until(deadline()); left > 0 {
			timer.Reset(left)
			return
		}
		(*cancel)(context.DeadlineExceeded)
	}
	timer = time.AfterFunc(math.MaxInt64, check) // it must not fire before it is assigned
	check()
	return deadlineContext{ctx}, func() {
		expire.Store(nil)
		timer.Stop()
		cancel(nil)
	}
}

// A deadlineContext has a deadline that can move, so it reports only its parent's.
type deadlineContext struct{ context.Context }

func (c deadlineContext) Err() error {
	err := c.Context.Err()
	if err != nil && errors.Is(context.Cause(c.Context), context.DeadlineExceeded) {
		return context.DeadlineExceeded
	}
	return err
}
