package stream

import (
	"context"
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/liveness"
	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
)

// A dialer may race several attempts, and more than one may connect. It commits
// the one that it keeps, and the listener gives only that one to its application.

// Commit tells the peer that this racing attempt is the one to keep.
func (c *Conn) Commit() error {
	c.driver.Lock()
	defer c.driver.Unlock()
	if c.peer.Extended() {
		c.out.controls.add(controlCommit)
		c.flushControlMayUnlock()
	}
	return c.err
}

// AwaitCommit waits until the peer commits a racing attempt, for at most the
// failure timeout, which congestion extends. If ctx ends first, it aborts the stream.
func (c *Conn) AwaitCommit(ctx context.Context) error {
	stop := context.AfterFunc(ctx, c.Abort)
	defer stop()
	host, began := c.qp.Info().Remote.Addr(), time.Now()
	c.driver.Lock()
	defer c.driver.Unlock()
	var deadline progress.Deadline
	defer deadline.Set(&c.driver, time.Time{})
	for !c.committed {
		deadline.Set(&c.driver, liveness.HandshakeDeadline(host, began, c.timeout))
		switch {
		case c.err != nil:
			return fmt.Errorf("the dialer dropped this attempt: %w", c.err)
		case c.closing.peerDoneWriting() || deadline.Expired():
			return fmt.Errorf("%w: the dialer did not confirm this attempt", verbs.ErrPeerLost)
		}
		c.driver.Wait()
	}
	return nil
}
