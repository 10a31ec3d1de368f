package stream

import (
	"context"
	"fmt"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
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
	if c.closing.peerClosed() {
		return nil // it has accepted the stream, and is done with it already
	}
	return c.err
}

// AwaitCommit waits until the peer commits a racing attempt. If ctx ends first, it
// aborts the stream and returns the cause.
func (c *Conn) AwaitCommit(ctx context.Context) error {
	stop := context.AfterFunc(ctx, c.Abort)
	defer stop()
	c.driver.Lock()
	defer c.driver.Unlock()
	for !c.committed {
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case c.err != nil:
			return fmt.Errorf("the dialer dropped this attempt: %w", c.err)
		case c.closing.peerDoneWriting():
			return fmt.Errorf("%w: the dialer did not confirm this attempt", verbs.ErrPeerLost)
		}
		c.driver.Wait()
	}
	return nil
}
