package softiwarp

import (
	"sync/atomic"

	"github.com/rdmaconn/rdmaconn/internal/base/spin"
	"github.com/rdmaconn/rdmaconn/internal/base/wakeup"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// pollsPerRead is how often Poll reads the socket while completions are queued.
const pollsPerRead = 8

// A waiter is the state of the goroutine that calls Poll and Wait.
type waiter struct {
	interrupted atomic.Bool
	// parked means that Wait is parked on the socket, or is about to be.
	parked atomic.Bool
	// wakeUnopened wakes a Wait that began before there was a socket.
	wakeUnopened chan struct{}
	// tryReceive is qp.tryReceive, bound once so that parking allocates nothing.
	tryReceive     func(uintptr) bool
	pollsSinceRead int
	policy         spin.Policy
}

// Poll implements verbs.QP.
func (q *qp) Poll(cs []verbs.Completion) (int, error) {
	if q.isOpen.Load() && q.readDue() {
		q.receive()
	}
	return q.takeCompletions(cs)
}

// readDue counts a poll, and reports whether it should read the socket. Queued
// completions come first, but not every time. Otherwise an owner that keeps
// completing its own sends would starve the peer.
func (q *qp) readDue() bool {
	q.waiter.pollsSinceRead++
	if q.hasCompletions.Load() && q.waiter.pollsSinceRead < pollsPerRead {
		return false
	}
	q.waiter.pollsSinceRead = 0
	return true
}

// complete queues c for Poll, unless the queue pair has failed.
func (q *qp) complete(c verbs.Completion) {
	q.mu.Lock()
	if q.cause == nil {
		q.completions.Push(c)
		if q.completions.Len() == 1 {
			q.hasCompletions.Store(true)
		}
	}
	q.mu.Unlock()
}

// takeCompletions moves completions to cs. When a failed queue pair has none left,
// it returns the cause of the failure.
func (q *qp) takeCompletions(cs []verbs.Completion) (int, error) {
	failed := q.failed.Load()
	if failed {
		q.release()
	} else if !q.hasCompletions.Load() {
		return 0, nil
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.completions.Len() == 0 && failed {
		return 0, q.cause
	}
	n := min(len(cs), q.completions.Len())
	for i := range n {
		cs[i] = q.completions.Pop()
	}
	if q.completions.Len() == 0 {
		q.hasCompletions.Store(false)
	}
	return n, nil
}

// Wait implements verbs.QP.
func (q *qp) Wait(cs []verbs.Completion) (int, error) {
	if q.isOpen.Load() && !q.waitIsOver() {
		q.waiter.policy.Spin(q.receiveAndCheck)
	}
	for {
		switch {
		case q.hasCompletions.Load() || q.failed.Load():
			return q.Poll(cs)
		case q.waiter.interrupted.Load():
			n, err := q.Poll(cs)
			if n == 0 {
				q.waiter.interrupted.Store(false)
			}
			return n, err
		case q.isOpen.Load():
			q.waiter.pollsSinceRead = 0
			q.park()
		default:
			<-q.waiter.wakeUnopened
		}
	}
}

// park handles input as it arrives, until Wait may have something to return.
func (q *qp) park() {
	q.awaitMu.Lock()
	q.sock.await(q.waiter.tryReceive)
	q.waiter.parked.Store(false)
	q.awaitMu.Unlock()
}

// tryReceive handles the input that has arrived. It returns false if Wait should park.
func (q *qp) tryReceive(uintptr) bool {
	q.waiter.parked.Store(false)
	drained := q.receive()
	if !drained {
		return true
	}
	// The flag is set before the last check, so that no wake-up is missed.
	q.waiter.parked.Store(true)
	return q.waitIsOver()
}

// waitIsOver reports whether Wait has a reason to return.
func (q *qp) waitIsOver() bool {
	return q.hasCompletions.Load() || q.failed.Load() || q.waiter.interrupted.Load()
}

// receiveAndCheck is one step of a spin. It reports whether Wait has a reason to return.
func (q *qp) receiveAndCheck() bool {
	if q.awaitMu.TryLock() { // otherwise the queue pair has been closed, and lingers
		q.sock.mute()
		q.awaitMu.Unlock()
	}
	q.waiter.pollsSinceRead = 0
	drained := false
	for !drained && !q.waitIsOver() {
		drained = q.receive()
	}
	return q.waitIsOver()
}

// wakeWaiter makes a parked Wait check again whether it should return.
func (q *qp) wakeWaiter() {
	if q.waiter.parked.Load() && q.waiter.parked.Swap(false) {
		q.sock.wake()
	}
}

// Interrupt implements verbs.QP.
func (q *qp) Interrupt() {
	q.waiter.interrupted.Store(true)
	q.wakeWaiter()
	wakeup.Send(q.waiter.wakeUnopened)
}
