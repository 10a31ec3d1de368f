package liveness

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/instant"
)

// Confirmations holds a listener's waits for dialers to confirm their connections. In a
// burst those messages queue at the dialer, which already counts itself as connected. So a
// wait begins afresh whenever a connection that may have been ahead of it is confirmed.
//
// The zero value is ready to use.
type Confirmations struct {
	mu    sync.Mutex
	waits map[*confirmation]struct{}
}

type confirmation struct {
	host           netip.Addr
	began, renewed time.Time
}

// Begin starts the wait of a handshake with host that began at the given time. The context
// ends at the [HandshakeDeadline], or limit after the last renewal if that is later, but
// never after the stall limit. The caller must call end.
func (c *Confirmations) Begin(
	parent context.Context, host netip.Addr, began time.Time, limit time.Duration,
) (ctx context.Context, end func(confirmed bool)) {
	w := &confirmation{host: host, began: began, renewed: began}
	c.mu.Lock()
	if c.waits == nil {
		c.waits = make(map[*confirmation]struct{})
	}
	c.waits[w] = struct{}{}
	c.mu.Unlock()

	ctx, cancel := withMovingDeadline(parent, func() time.Time {
		c.mu.Lock()
		extension := min(w.renewed.Sub(began), StallLimit(limit)-limit)
		c.mu.Unlock()
		return instant.Later(began.Add(limit+extension), HandshakeDeadline(host, began, limit))
	})
	return ctx, func(confirmed bool) {
		cancel()
		c.end(w, limit, confirmed)
	}
}

func (c *Confirmations) end(w *confirmation, limit time.Duration, confirmed bool) {
	now := time.Now()
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.waits, w)
	if !confirmed {
		return
	}
	for other := range c.waits {
		// Connections that came much later do not count, or a busy listener would always wait.
		if other.host == w.host && w.began.Sub(other.began) < limit {
			other.renewed = now
		}
	}
}
