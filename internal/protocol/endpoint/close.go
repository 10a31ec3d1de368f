package endpoint

import (
	"cmp"
	"errors"
	"net"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
)

const (
	// refusalTime is how long, besides a round trip, a peer is given to refuse work
	// before TCP's acknowledgement counts as proof that it has arrived.
	refusalTime = 100 * time.Millisecond
	// maxUnproven caps the unproven bytes that a close reports. The count runs from
	// the last flush, so most of a larger one has arrived long ago.
	maxUnproven = 1 << 20
)

// Close disconnects and frees the endpoint's memory. If no send is unfinished, it
// first waits for proof that the finished ones have arrived, as package closing
// decides. It releases the lock while it waits.
func (e *Endpoint) Close() error {
	var earlyMemoryErr error
	if e.revokeNeedsFlush() {
		// A flush needs the connection, so the memory is freed first.
		earlyMemoryErr = e.freeMemory()
	}

	e.driver.Lock()
	if e.closed {
		defer e.driver.Unlock()
		return e.opError("close", net.ErrClosed)
	}
	e.closed = true
	flushErr := e.disconnectMayUnlock()
	e.driver.Unlock()

	memoryErr := e.freeMemory()
	e.driver.Lock()
	defer e.driver.Unlock()
	return e.opError("close", cmp.Or(flushErr, earlyMemoryErr, memoryErr))
}

// Abort is like Close, but does not wait for the peer. It returns any error from
// freeing the memory.
func (e *Endpoint) Abort() error {
	e.driver.Lock()
	e.closed = true
	e.releaseMayUnlock()
	e.driver.Unlock()
	return e.freeMemory()
}

// AwaitUnused returns once an endpoint that its program has dropped can be closed.
// While memory is exposed the peer can use it with no call at this end, so that is
// only when the connection has ended. It releases the lock while it waits.
func (e *Endpoint) AwaitUnused() {
	e.driver.Lock()
	defer e.driver.Unlock()
	for e.err == nil && e.memory.Domain().HasExposures() {
		e.driver.Sleep()
	}
}

// releaseMayUnlock closes the queue pair of an endpoint that is closed, drops unread
// messages, and deregisters what its work has used.
func (e *Endpoint) releaseMayUnlock() {
	e.failMayUnlock(net.ErrClosed)
	e.inbox.close()
	// Other goroutines may be closing some of these, or may be about to.
	unused := slices.Clone(e.unused)
	for t := e.completed.first; t != nil; t = t.next {
		unused = append(unused, t.memory.Unused...)
	}
	e.deregisterMayUnlock(unused)
	e.unused = nil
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

// disconnectMayUnlock releases an endpoint that has just been closed, or leaves that to
// the background. It returns an error unless the finished sends have arrived.
func (e *Endpoint) disconnectMayUnlock() error {
	switch {
	case e.sends.hasCallersWork():
		// That work must begin to fail before the lock is released. Otherwise Poll could
		// report the end of the endpoint ahead of its completions.
		e.releaseMayUnlock()
		return nil
	case e.sends.unproven == 0 || e.arrivedLongAgo():
		e.awaitLateAckMayUnlock()
		e.releaseMayUnlock()
		return nil
	}
	options := closing.Options{InterruptedRead: e.waiters.count > 0, HoldsMemory: e.receives.posted.n > 0}
	timeout := e.conn.FailureTimeout
	e.postLastFlush()
	e.driver.Unlock()
	defer e.driver.Lock()
	return closing.Finish((*closer)(e), timeout, options)
}

// arrivedLongAgo reports whether the peer's TCP has acknowledged all finished sends,
// and the peer has had time to refuse them. That lets an idle endpoint close at once.
// Streams ask for proof as they go, but here that would delay the completions behind it.
func (e *Endpoint) arrivedLongAgo() bool {
	if e.err != nil {
		return false
	}
	d := e.qp.Delivery()
	seesTCP := d.RoundTrip > 0
	return seesTCP && !d.Pending && time.Since(e.sends.finishedAt) >= refusalTime+d.RoundTrip
}

// awaitLateAckMayUnlock gives the device time to acknowledge a message that it has
// reported lately. Disconnecting at once could fail the peer's Send. A round trip is
// long enough, and this end loses nothing if the peer does not answer.
func (e *Endpoint) awaitLateAckMayUnlock() {
	limit := min(e.conn.FailureTimeout, progress.CloseGrace) - time.Since(e.receives.arrivedAt)
	if limit > 0 {
		e.postLastFlush()
		e.awaitLastFlushMayUnlock(limit)
	}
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

// postLastFlush posts the flush of an endpoint that is closing, unless it has failed.
func (e *Endpoint) postLastFlush() {
	// Callers that are blocked must not have to wait for the peer too.
	e.failAll(&e.receives.waiting, net.ErrClosed)
	e.driver.Wake()
	e.enqueue(e.tasks.get(&Work{Op: OpFlush}, nil, toNobody))
	e.dispatchAndWake()
}

// awaitLastFlushMayUnlock waits until that flush has finished or failed, or limit has passed.
func (e *Endpoint) awaitLastFlushMayUnlock(limit time.Duration) {
	var deadline progress.Deadline
	deadline.Set(&e.driver, time.Now().Add(limit))
	defer deadline.Set(&e.driver, time.Time{})
	for e.sends.posted.n+e.sends.waiting.n > 0 && !deadline.Expired() {
		e.driver.Wait()
	}
}

// closer implements closing.Conn without adding exported methods to Endpoint.
type closer Endpoint

func (c *closer) Wait(limit time.Duration) closing.Status {
	e := (*Endpoint)(c)
	e.driver.Lock()
	defer e.driver.Unlock()
	e.awaitLastFlushMayUnlock(limit)
	// If one of the ends had chosen to stop, that is not a failure of Close.
	stopped := errors.Is(e.err, verbs.ErrDisconnected) || e.err == errPostedCanceled
	if e.sends.unproven == 0 || stopped {
		return closing.Status{Done: true}
	}
	s := closing.Status{Unproven: min(e.sends.unproven, maxUnproven), Err: e.err, Since: e.sends.finishedAt}
	if e.err == nil {
		s.Delivery = e.qp.Delivery()
	}
	return s
}

func (c *closer) Release() {
	e := (*Endpoint)(c)
	e.driver.Lock()
	defer e.driver.Unlock()
	e.releaseMayUnlock()
}

// A closedError is the error of an endpoint that failed and was then closed. It reads
// as the failure, and also matches net.ErrClosed.
type closedError struct{ cause error }

func (e closedError) Error() string        { return e.cause.Error() }
func (e closedError) Unwrap() error        { return e.cause }
func (e closedError) Is(target error) bool { return target == net.ErrClosed }

// failMayUnlock closes the queue pair and fails all unfinished work. Messages in the
// inbox can still be received. A later call only waits until that work has failed.
func (e *Endpoint) failMayUnlock(err error) {
	for e.stopping {
		e.driver.Sleep()
	}
	if e.err != nil {
		return
	}
	e.stopping = true
	e.driver.Stop()
	e.driver.Unlock()
	e.qp.Close()
	e.driver.Lock()
	e.stopping = false
	e.err = err
	e.failAll(&e.sends.posted, err)
	e.failAll(&e.receives.posted, err)
	e.dispatch()
	e.driver.Wake()

	e.memory.Domain().RemoveFlusher((*readFlusher)(e))
	e.tasks.stopTrimming()
	if e.pacer != nil {
		e.pacer.timer.Stop()
	}
	for i := range e.waiters.watches {
		e.waiters.watches[i].clear()
	}
	e.unused = e.mapper.Close()
	if e.inbox.region != nil {
		e.unused = append(e.unused, e.inbox.region)
	}
	e.deregisterMayUnlock(e.unused)
}
