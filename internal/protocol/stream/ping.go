package stream

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Ping times a proof of delivery, which the peer's application never sees.
func (c *Conn) Ping(ctx context.Context) (time.Duration, error) {
	if prover, ok := c.qp.(verbs.Prover); ok && !prover.Proves() {
		return 0, fmt.Errorf("%w: this iWARP peer answers nothing that is safe to send it", errors.ErrUnsupported)
	}
	defer context.AfterFunc(ctx, func() {
		c.driver.Lock()
		defer c.driver.Unlock()
		c.driver.Wake()
	})()
	c.driver.Lock()
	defer c.driver.Unlock()

	var start time.Time
	var answer mark
	for q := &c.sends; ; {
		switch {
		case c.closed:
			return 0, net.ErrClosed
		case c.err != nil:
			return 0, c.err
		case !start.IsZero() && q.reached(answer):
			return time.Since(start), nil
		case ctx.Err() != nil:
			return 0, ctx.Err()
		case !start.IsZero() || q.freeSlots() <= controlSlots+1:
			c.driver.Wait()
		case c.posting:
			c.awaitPost()
		default:
			if c.qp.Caps().Quirks.EarlyCompletion {
				// A flush may only wait for TCP, which then needs something to acknowledge.
				q.add(verbs.OpWrite, verbs.Segment{}, remoteBuffer{})
			}
			q.add(verbs.OpFlush, verbs.Segment{}, remoteBuffer{})
			q.signal()
			start, answer = time.Now(), q.posted
			c.post(nil)
			c.update()
		}
	}
}
