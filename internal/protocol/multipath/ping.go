package multipath

import (
	"context"
	"net"
	"time"
)

// Ping times a round trip on the active path, or on the one that takes over from it.
func (c *Conn) Ping(ctx context.Context) (time.Duration, error) {
	stop := c.wakeWhenDone(ctx)
	defer stop()
	c.mu.Lock()
	defer c.mu.Unlock()
	var (
		probed *subflow
		ackPos int64
	)
	start := time.Now()
	for {
		switch {
		case c.closing.closed():
			return 0, net.ErrClosed
		case probed != nil && probed.acked >= ackPos:
			return time.Since(start), nil
		case c.err != nil:
			return 0, c.err
		case ctx.Err() != nil:
			return 0, ctx.Err()
		case c.active != nil && c.active != probed:
			probed = c.active
			ackPos = c.probe(probed)
			c.flushMayUnlock()
		default:
			c.awaitAckMayUnlock(c.active)
		}
	}
}

// Check probes a path on which the caller's own traffic has fallen silent. If there is no
// answer, the path becomes suspect as soon as it would if it carried the connection's data.
func (c *Conn) Check(index int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	sf := c.slots[index].subflow
	if c.err != nil || sf == nil || sf.suspect() || sf.acked < sf.checkedEnd {
		return
	}
	sf.checkedEnd = c.probe(sf)
	c.tickSoon()
	c.flushMayUnlock()
}
