package liveness

import (
	"context"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestHandshakesWaitOutCongestion(t *testing.T) {
	host, other := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
	for name, c := range map[string]struct {
		congested      netip.Addr
		lasts, timeout time.Duration
	}{
		"AnotherHost": {other, time.Minute, limit},
		"ForAWhile":   {host, 30 * time.Second, 30*time.Second + limit},
		"ForEver":     {host, 10 * time.Minute, StallLimit(limit)},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				defer congested.Clear()
				began := time.Now()
				ctx, cancel := WithHandshakeDeadline(t.Context(), host, began, limit)
				defer cancel()
				ended := make(chan time.Duration, 1)
				context.AfterFunc(ctx, func() { ended <- time.Since(began) })
				for time.Since(began) < c.lasts {
					time.Sleep(3 * time.Second)
					ReportCongestion(c.congested, time.Now())
				}
				require.Equal(t, c.timeout, <-ended)
				require.Equal(t, context.DeadlineExceeded, ctx.Err())
			})
		})
	}
}

func TestCancelledHandshakeIsNoTimeout(t *testing.T) {
	ctx, cancel := WithHandshakeDeadline(t.Context(), netip.Addr{}, time.Now(), limit)
	cancel()
	require.Equal(t, context.Canceled, ctx.Err())
}
