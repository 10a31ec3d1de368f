package shm

import (
	"sync/atomic"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/spin"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const (
	// hangUpInterval is how often an end that does not park asks whether its peer was killed.
	hangUpInterval = time.Millisecond
	// roomToWake is how many more blocks must be free before a sender is woken, so that it
	// does not wake for each.
	roomToWake = blockCount / 4
	// parksPerDiscard is how often the bells are taken from the socket. Each wakes Go's poller even
	// if earlier ones are unread, and reading one wakes the peer's poller for nothing. A park asks for
	// at most two.
	parksPerDiscard = 8
)

// A waiter is the state of the goroutine that calls Poll and Wait.
type waiter struct {
	qp          *qp
	interrupted atomic.Bool
	// parked means that Wait is parked on the socket, or is about to be.
	parked atomic.Bool
	// unopened wakes a Wait that began before there was a socket.
	unopened chan struct{}

	policy spin.Policy
	// hangUpCheckedAt is when the socket was last checked.
	hangUpCheckedAt time.Time
	parks           int

	// These methods of qp are bound once, so that waiting allocates nothing.
	watch       func() bool
	prepareWait func(uintptr) bool
}

func (w *waiter) init(q *qp) {
	w.qp, w.unopened = q, make(chan struct{}, 1)
	w.watch, w.prepareWait = q.watch, q.prepareWait
	w.policy.Fixed = q.options.BusyPoll
}

// wake makes a Wait check again whether it should return.
func (w *waiter) wake() {
	if w.parked.Load() && w.parked.Swap(false) {
		w.qp.sock.wake()
	}
}

// wakeUnopened is wake for a change that can come before the connection is open.
func (w *waiter) wakeUnopened() {
	w.wake()
	select {
	case w.unopened <- struct{}{}:
	default:
	}
}

// Interrupt implements verbs.QP.
func (q *qp) Interrupt() {
	q.waiter.interrupted.Store(true)
	q.waiter.wakeUnopened()
}

// Poll implements verbs.QP.
func (q *qp) Poll(cs []verbs.Completion) (int, error) {
	n, err := q.poll(cs)
	if n > 0 || err != nil || !q.isOpen.Load() {
		return n, err
	}
	q.rx.mu.Lock()
	hungUp := !q.released && q.checkHangUp()
	q.rx.mu.Unlock()
	if hungUp {
		return q.poll(cs)
	}
	return 0, nil
}

// poll is Poll with no system call, and so does not see that the peer has been killed.
func (q *qp) poll(cs []verbs.Completion) (n int, err error) {
	if q.tx.hasCompletions.Load() {
		n = q.tx.takeCompletions(cs)
	}
	if q.isOpen.Load() {
		n += q.work(cs[n:])
	}
	if q.tx.hasCompletions.Load() {
		n += q.tx.takeCompletions(cs[n:])
	}
	if n > 0 || !q.failed.Load() {
		return n, nil
	}
	q.release()
	if n = q.tx.takeCompletions(cs); n > 0 {
		return n, nil // they came just before the failure
	}
	return 0, q.failure()
}

// work receives, and sends what was waiting for room. It returns the number of completions.
func (q *qp) work(cs []verbs.Completion) int {
	q.rx.mu.Lock()
	defer q.rx.mu.Unlock()
	if q.failed.Load() {
		return 0
	}
	n, err := q.receive(cs)
	q.tellHandled()
	if err == nil && !q.hasRoomAgain() {
		return n
	}
	q.tx.mu.Lock()
	defer q.tx.mu.Unlock()
	if err == nil && !q.failed.Load() {
		err = q.transmit()
		q.finishSending()
	}
	if err != nil {
		q.stop(err)
	}
	return n
}

// hasRoomAgain reports whether the peer has released a block of a ring that was full.
func (q *qp) hasRoomAgain() bool {
	at := q.tx.blockedAt.Load()
	return at != 0 && q.peer.released.Load() >= at
}

// hasWork reports whether Wait has a reason to poll again. The caller holds rx.mu.
func (q *qp) hasWork() bool {
	return q.failed.Load() || q.rx.ring.hasRecord() || q.tx.hasCompletions.Load() ||
		q.waiter.interrupted.Load() || q.hasRoomAgain() || q.rx.hungUp || q.peer.ended.Load() != 0
}

// Wait implements verbs.QP.
func (q *qp) Wait(cs []verbs.Completion) (int, error) {
	w := &q.waiter
	for {
		n, err := q.poll(cs)
		switch {
		case n > 0 || err != nil:
			return n, err
		case w.interrupted.Load():
			w.interrupted.Store(false)
			return 0, nil
		case !q.isOpen.Load():
			<-w.unopened
		case !q.spin():
			q.park()
		}
	}
}

// spin waits for work without parking, and reports whether any came.
func (q *qp) spin() bool {
	w := &q.waiter
	q.rx.mu.Lock()
	defer q.rx.mu.Unlock()
	if q.hasWork() {
		return true
	}
	q.rx.caughtUp = w.policy.Spin(w.watch)
	q.rx.ring.prefetch()
	return q.rx.caughtUp
}

// watch is one step of a spin. It reports whether there is work. The caller holds rx.mu.
func (q *qp) watch() bool {
	// A check takes far less time than the spin's look at the clock.
	const checks = 32
	for range checks {
		if q.hasWork() {
			return true
		}
	}
	// A long spin does not park in time to see a killed peer.
	return q.options.BusyPoll > 0 && q.checkHangUp()
}

// checkHangUp checks the socket, unless that was done a moment ago, and returns rx.hungUp.
// The caller holds rx.mu.
func (q *qp) checkHangUp() bool {
	if now := time.Now(); now.Sub(q.waiter.hangUpCheckedAt) >= hangUpInterval {
		q.waiter.hangUpCheckedAt = now
		q.rx.hungUp = q.sock.hungUp()
	}
	return q.rx.hungUp
}

// park waits on Go's poller until there is work.
func (q *qp) park() {
	q.sock.await(q.waiter.prepareWait)
	q.waiter.parked.Store(false)
	q.rx.mu.Lock()
	defer q.rx.mu.Unlock()
	if !q.released && q.own.asleep.Load() != 0 {
		q.own.asleep.Store(0)
	}
}

// prepareWait reports whether there is work. If not, it has asked the peer to ring.
func (q *qp) prepareWait(uintptr) bool {
	q.rx.mu.Lock()
	defer q.rx.mu.Unlock()
	if q.hasWork() {
		return true
	}
	q.waiter.parks++
	if q.waiter.parks%parksPerDiscard == 0 {
		q.sock.discardBells()
	}
	q.rx.hungUp = q.sock.hungUp()
	// The flags are set before the last check, so that no wake-up is missed.
	q.waiter.parked.Store(true)
	q.own.asleep.Store(1)
	if at := q.tx.blockedAt.Load(); at != 0 {
		q.own.wakeAtReleased.Store(at + roomToWake)
	}
	return q.hasWork()
}
