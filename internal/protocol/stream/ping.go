package stream

import (
	"context"
	"net"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// Ping measures the round trip by timing a proof of delivery, which the peer's
// application never sees.
func (c *Conn) Ping(ctx context.Context) (time.Duration, error) {
	if !c.canProve() {
		return 0, errNoProof
	}
	stop := c.wakeWhenDone(ctx)
	defer stop()
	c.driver.Lock()
	defer c.driver.Unlock()

	q := &c.out.queue
	var sentAt time.Time
	var pos queuePos
	for {
		sent := !sentAt.IsZero()
		switch {
		case c.closing.closed():
			return 0, net.ErrClosed
		case c.err != nil:
			return 0, c.err
		case sent && q.reached(pos):
			return time.Since(sentAt), nil
		case ctx.Err() != nil:
			return 0, ctx.Err()
		case sent || q.freeSlots() <= controlSlots+1:
			c.driver.Wait()
		case c.out.posting():
			c.awaitPost()
		default:
			if c.qp.Caps().Quirks.EarlyCompletion {
				// Here a flush may only wait for TCP's ack, so TCP needs something to send.
				q.add(verbs.OpWrite, nil, 0, remoteBuffer{})
			}
			q.add(verbs.OpFlush, nil, 0, remoteBuffer{})
			q.signal()
			sentAt = time.Now()
			pos = q.posted
			c.postMayUnlock(nil)
			c.flushControlMayUnlock()
		}
	}
}
