package endpoint

import (
	"context"
	"fmt"
)

// revokeNeedsFlush reports whether the queue pair can go on reading memory after it
// has been revoked, to finish a response to the peer's Read. It needs no lock.
func (e *Endpoint) revokeNeedsFlush() bool { return e.quirks.SlowRevoke }

// readFlusher implements regions.Flusher for an endpoint on which revoking needs a
// flush.
type readFlusher Endpoint

// FlushReads returns nil once a flush has succeeded or the queue pair is closed. Either
// proves that the responses to the peer's earlier Reads have stopped. It takes the
// lock, and releases it while it waits.
func (f *readFlusher) FlushReads(ctx context.Context) error {
	e := (*Endpoint)(f)
	flushed := e.Do(ctx, &Work{Op: OpFlush}, nil)
	if flushed.Err == nil {
		return nil
	}
	e.driver.Lock()
	defer e.driver.Unlock()
	if e.closed {
		// Close may be waiting for an acknowledgement, which failing now would lose.
		e.await(ctx, func() bool { return e.err != nil })
	}
	if e.err == nil && ctx.Err() != nil {
		return e.config.ContextError(ctx.Err())
	}
	e.failMayUnlock(fmt.Errorf("cannot revoke memory: %w", flushed.Err))
	return nil
}
