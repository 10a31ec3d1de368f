package endpoint

import (
	"context"
	"fmt"
)

// readFlusher implements regions.Flusher for an endpoint whose queue pair has the
// SlowRevoke quirk.
type readFlusher Endpoint

// FlushReads returns once a flush has succeeded or the queue pair is closed. Either
// proves that the responses to the peer's earlier Reads have stopped. It takes the
// lock.
func (f *readFlusher) FlushReads() {
	e := (*Endpoint)(f)
	flushed := e.Do(context.Background(), &Work{Op: OpFlush}, nil)
	if flushed.Err == nil {
		return
	}
	e.driver.Lock()
	defer e.driver.Unlock()
	// Close may be waiting for an acknowledgement, which failing now would lose.
	for e.closed && e.err == nil {
		e.driver.Sleep()
	}
	e.fail(fmt.Errorf("cannot revoke memory: %w", flushed.Err))
}
