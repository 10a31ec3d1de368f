//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"net"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// failed reports whether the queue pair has a cause, which may be Close.
func (q *queuePair) failed() bool { return q.state.Load() != qpRunning }

func (q *queuePair) stopped() bool { return q.state.Load() == qpStopped }

// setCause records err, unless the present cause is as specific. If it returns
// true, err is the first cause, and the caller must run teardown.
func (q *queuePair) setCause(err error) (first bool) {
	q.causeMu.Lock()
	defer q.causeMu.Unlock()
	first = q.cause == nil
	if first || (!q.causeFinal && moreSpecific(err, q.cause)) {
		q.cause = err
	}
	q.state.CompareAndSwap(qpRunning, qpFailing)
	return first
}

// err returns the cause, or nil if there is none yet.
func (q *queuePair) err() error {
	if q.closed.Load() {
		return net.ErrClosed
	}
	q.causeMu.Lock()
	defer q.causeMu.Unlock()
	return q.cause
}

// fail ends the queue pair. It does not block, and the caller may hold any lock
// but q.causeMu.
func (q *queuePair) fail(err error) {
	if q.setCause(err) {
		go q.teardown()
	}
}

func (q *queuePair) evict() {
	q.fail(verbs.ErrDeviceRemoved)
	<-q.done
	q.releaseDomain()
}

func (q *queuePair) Close() error {
	q.closed.Store(true)
	if q.setCause(net.ErrClosed) {
		q.teardown()
	}
	<-q.done
	q.releaseDomain()
	return nil
}

// teardown runs once, with no lock held, after the first cause is set.
func (q *queuePair) teardown() {
	defer close(q.done)

	// Taking each lock waits for a call that is under way. Later calls see the cause.
	q.mu.Lock()
	id, connectCall, info, query := q.id, q.connectCall, q.info, q.query.done
	// The kernel keeps an iWARP identifier until its handshake is over, which
	// may take ten seconds.
	slowDestroy := q.dev.iwarp && q.handshakeStarted && !q.opened.Load()
	for _, timer := range []*time.Timer{q.watchdogTimer, q.startTimer} {
		if timer != nil {
			timer.Stop()
		}
	}
	q.watchdog.watch.Leave()
	q.mu.Unlock()
	q.sendMu.Lock()
	q.held = nil
	q.sendMu.Unlock()
	q.recvMu.Lock()
	q.recvWRs, q.recvSGEs = nil, nil
	q.recvMu.Unlock()

	if !q.closed.Load() {
		q.refineCause(&info)
	}
	q.causeMu.Lock()
	q.causeFinal = true
	q.causeMu.Unlock()

	// The owner stops polling first, because cxgb4 would make it spin until the device has stopped.
	q.pollMu.Lock()
	q.cqClosed = true
	q.pollMu.Unlock()
	if id != nil {
		id.end(q.err())
		if q.dev.iwarp && q.opened.Load() {
			ffi.Disconnect(id.raw) // ends the TCP stream with a FIN
		}
	}
	_ = ffi.ModifyQP(q.qp, &ffi.QPAttr{State: ffi.StateError}, ffi.MaskState)
	if !q.closed.Load() {
		q.takeLastCompletions()
	}

	if slowDestroy {
		q.markStopped()
		go func() {
			id.abortHandshake(connectCall)
			q.free()
		}()
		return
	}
	// Destroying the identifier tells the peer. That comes first, so that the peer
	// does not take a queue pair that has stopped answering for a failure.
	if id != nil {
		id.destroy()
	}
	switch {
	case query == nil:
		q.free()
	case q.dev.quirks.software: // it answers at once, and may touch buffers until it is destroyed
		<-query
		q.free()
	default:
		q.markStopped()
		go func() {
			<-query
			q.free()
		}()
	}
}

// takeLastCompletions empties the completion queue of a queue pair that has stopped.
func (q *queuePair) takeLastCompletions() {
	q.pollMu.Lock()
	defer q.pollMu.Unlock()
	for q.takeBatchLocked() {
	}
}

// refineCause looks for a more specific cause in each place where one may be waiting.
func (q *queuePair) refineCause(info *verbs.Info) {
	q.dev.drainAsyncEvents()
	q.dev.drainCMEvents()
	q.drainCQ()
	if q.dev.removed() {
		q.setCause(verbs.ErrDeviceRemoved)
	} else if fault := findLocalFault(q.err(), info); fault != nil {
		q.setCause(fault)
	}
}

// markStopped lets Poll and Wait report the cause.
func (q *queuePair) markStopped() {
	q.state.Store(qpStopped)
	q.wake()
}

// free destroys what newQueuePair made.
func (q *queuePair) free() {
	if q.qp != nil {
		q.dev.setAsyncHandler(nil, ffi.AddressOf(q.qp), q.cq.cq)
		ffi.DestroyQP(q.qp)
	}
	if q.cq != nil {
		q.markStopped()
		q.cq.destroy()
	}
	q.domain.release()
}
