package endpoint

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
)

// Close disconnects and frees the endpoint's memory. If no send is unfinished, it
// first waits until the peer has acknowledged the finished ones. It releases the lock
// while it waits.
func (e *Endpoint) Close() error {
	var memoryErr error
	if e.revokeNeedsFlush() {
		// A flush needs the connection, so the memory is freed first.
		memoryErr = e.freeMemory()
	}

	e.driver.Lock()
	if e.closed {
		defer e.driver.Unlock()
		return e.opError("close", net.ErrClosed)
	}
	e.closed = true
	flushErr := e.flushBeforeClose()
	// Unfinished work must fail before the lock is released. Otherwise Poll could
	// report the end of the endpoint ahead of that work's completions.
	e.fail(net.ErrClosed)
	e.driver.Unlock()

	abortErr := e.Abort()
	e.driver.Lock()
	defer e.driver.Unlock()
	return e.opError("close", cmp.Or(flushErr, memoryErr, abortErr))
}

// Abort is like Close, but does not wait for the peer. It returns any error from
// freeing the memory.
func (e *Endpoint) Abort() error {
	if e.config.OnClose != nil {
		defer e.config.OnClose()
	}
	e.driver.Lock()
	e.closed = true
	e.fail(net.ErrClosed)
	e.inbox = inbox{}
	e.driver.Unlock()
	return e.freeMemory()
}

// freeMemory closes the endpoint's regions and exposures, unless that has been
// done. The lock must not be held, because revoking may need a flush.
func (e *Endpoint) freeMemory() error {
	err := e.memory.Close()
	if err == net.ErrClosed {
		return nil
	}
	return err
}

// flushBeforeClose waits until the sends that have finished at both ends are
// acknowledged. It releases the lock while it waits.
func (e *Endpoint) flushBeforeClose() error {
	if e.sends.unacked {
		return e.awaitAck(e.conn.FailureTimeout)
	}
	if e.mayOweAck() {
		// Disconnecting now could fail the peer's Send. A round trip gives the ack time
		// to leave.
		e.sends.unacked = true
		_ = e.awaitAck(min(e.conn.FailureTimeout, progress.CloseGrace)) // this end has lost nothing
	}
	return nil
}

// mayOweAck reports whether the device may have reported a received message that it
// has not yet acknowledged.
func (e *Endpoint) mayOweAck() bool { return e.stats.Receives > 0 && e.qp.Caps().Quirks.LateAck }

// awaitAck waits until the peer has acknowledged the finished sends. It returns at
// once if a caller's send is unfinished, because Close abandons that. It releases
// the lock while it waits.
func (e *Endpoint) awaitAck(timeout time.Duration) error {
	if e.sends.hasCallersWork() {
		return nil
	}
	err := e.err
	if err == nil {
		err = e.flush(timeout)
	}
	if err == nil {
		return nil
	}
	if errors.Is(err, verbs.ErrDisconnected) || errors.Is(err, net.ErrClosed) {
		return nil // one of the ends chose to stop, which is not a failure of Close
	}
	return fmt.Errorf("finished work may not have arrived: %w", err)
}

// hasCallersWork reports whether q holds any task other than a cancelled flush.
func (q *sendQueue) hasCallersWork() bool {
	if q.waiting.n > 0 {
		return true
	}
	for t := q.posted.first; t != nil; t = t.next {
		if t.reportTo != toNobody {
			return true
		}
	}
	return false
}

// flush posts the last flush of an endpoint that is closing, and waits until the
// finished sends are acknowledged. It releases the lock while it waits.
func (e *Endpoint) flush(timeout time.Duration) error {
	// Callers that are blocked must not have to wait for the peer too.
	e.failAll(&e.receives.waiting, net.ErrClosed)
	e.driver.Wake()

	var deadline progress.Deadline
	deadline.Set(&e.driver, time.Now().Add(timeout))
	defer deadline.Set(&e.driver, time.Time{})

	e.enqueue(e.tasks.get(&Work{Op: OpFlush}, nil, toNobody))
	e.dispatchAndWake()
	for e.sends.unacked && e.err == nil && !deadline.Expired() {
		e.driver.Wait()
	}
	switch {
	case !e.sends.unacked:
		return nil
	case e.err != nil:
		return e.err
	}
	return fmt.Errorf("%w: no acknowledgement within %v", verbs.ErrPeerLost, timeout)
}

// fail closes the queue pair and fails all unfinished work. Messages in the inbox
// can still be received. Only the first call has any effect.
func (e *Endpoint) fail(err error) {
	if e.err != nil {
		return
	}
	e.err = err
	e.driver.Stop()
	e.qp.Close()
	e.failAll(&e.sends.posted, err)
	e.failAll(&e.receives.posted, err)
	e.dispatch()

	e.mapper.Close()
	e.memory.Domain().RemoveFlusher((*readFlusher)(e))
	if e.inbox.region != nil {
		_ = e.inbox.region.Close() // the endpoint already has an error to report
	}
	if e.pacer != nil {
		e.pacer.timer.Stop()
	}
	for i := range e.waiters.watches {
		e.waiters.watches[i].clear()
	}
}
