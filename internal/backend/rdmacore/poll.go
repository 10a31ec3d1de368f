//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"errors"
	"net"
	"os"
	"sync/atomic"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/spin"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A poller is the state of the completion queue, under pollMu.
type poller struct {
	// ready[taken:] are the completions that the owner has not had.
	ready []verbs.Completion
	taken int
	// frozen means that the completion queue is about to be destroyed.
	frozen bool

	// heard is set by whatever shows the peer to be alive, and cleared by the
	// watchdog. received is set by the first message, for good.
	heard, received bool
	// probing and nudging mean that the reserved slots are in use, and probeAt
	// is how many of the owner's requests are ahead of the probe.
	probing, nudging bool
	probeAt          uint64
	probeByTCP       bool
	// lastRetired is where the send queue stood when the watchdog last looked.
	lastRetired uint64
	// unproven are the IDs of the flushes and probes that wait for TCP.
	unproven []uint64

	interrupted, parked atomic.Bool
	// tryPark is parkOrPoll, bound once to save an allocation.
	tryPark func(uintptr) bool
	slept   bool // Wait's own
}

// harvest moves a batch of the device's completions to ready, and reports
// whether there may be more.
func (q *queuePair) harvest() bool {
	if q.frozen {
		return false
	}
	wcs := q.cq.poll()
	for i := range wcs {
		wc := &wcs[i]
		if wc.status != wcSuccess {
			q.fail(completionError(wc, q.dev.iwarp, q.dev.isSIW()))
			continue
		}
		if wc.id&^idMask == tagRecv {
			q.heard, q.received = true, true
			q.ready = append(q.ready, received(wc))
		} else if !q.deferProof(wc.id) {
			q.finish(wc.id)
		}
	}
	if q.received && q.holding.Load() {
		q.releaseHeld()
	}
	return len(wcs) == len(q.cq.wcs)
}

// finish takes the completion of a request on the send queue.
func (q *queuePair) finish(id uint64) {
	switch position := id & idMask; id &^ idMask {
	case tagSend:
		q.heard = q.heard || !q.dev.iwarp || q.sends.slot(position).overtaken
		q.ready = q.sends.complete(position, q.ready)
	case tagProbe:
		q.heard, q.probing = true, false
		q.ready = q.sends.pass(position, q.ready)
	case tagNudge:
		q.nudging = false
		q.ready = q.sends.pass(position, q.ready)
	}
}

func received(wc *ibvWC) verbs.Completion {
	done := verbs.Completion{ID: wc.id, Op: verbs.OpRecv, Len: wc.length}
	switch {
	case wc.opcode == wcRecvWriteImm:
		done.Op, done.Imm = verbs.OpRecvWriteImm, networkOrder(wc.imm)
	case wc.flags&wcHasImm != 0:
		done.Op, done.Imm = verbs.OpRecvImm, networkOrder(wc.imm)
	case wc.flags&wcHasInvalidate != 0:
		done.Op, done.Imm = verbs.OpRecvInvalidate, wc.imm
	}
	return done
}

// drain empties the completion queue for a goroutine other than the owner's. The
// owner needs no waking: if it is parked, those completions raised an event.
func (q *queuePair) drain() {
	q.pollMu.Lock()
	defer q.pollMu.Unlock()
	for q.harvest() {
	}
}

// fetch reports whether there is a completion for the owner.
func (q *queuePair) fetch() bool {
	for more := true; more && len(q.ready) == 0; {
		more = q.harvest()
	}
	return len(q.ready) > 0
}

func (q *queuePair) Poll(cs []verbs.Completion) (int, error) {
	// Once it has stopped, nothing is added to ready.
	stopped := q.stopped.Load()
	if stopped && q.closed.Load() {
		return 0, net.ErrClosed
	}
	q.pollMu.Lock()
	if !q.fetch() {
		q.pollMu.Unlock()
		if stopped {
			return 0, q.err()
		}
		return 0, nil
	}
	n := copy(cs, q.ready[q.taken:])
	if q.taken += n; q.taken == len(q.ready) {
		q.ready, q.taken = q.ready[:0], 0
	} else if q.taken > q.caps.SendDepth+q.caps.RecvDepth {
		q.ready, q.taken = q.ready[:copy(q.ready, q.ready[q.taken:])], 0
	}
	q.pollMu.Unlock()
	return n, nil
}

func (q *queuePair) Wait(cs []verbs.Completion) (int, error) {
	n, err := q.Poll(cs)
	if n == 0 && err == nil && q.options.BusyPoll > 0 {
		n, err = q.spin(cs)
	}
	for n == 0 && err == nil && len(cs) > 0 && !q.interrupted.Swap(false) {
		q.park()
		n, err = q.Poll(cs)
	}
	return n, err
}

// spin polls until BusyPoll is over.
func (q *queuePair) spin(cs []verbs.Completion) (n int, err error) {
	var loop spin.Loop
	for began := time.Now(); n == 0 && err == nil && !q.interrupted.Load() && time.Since(began) < q.options.BusyPoll; {
		loop.Yield()
		n, err = q.Poll(cs)
	}
	return n, err
}

// park sleeps until Wait may have something to return.
func (q *queuePair) park() {
	q.slept = false
	q.parked.Store(true)
	err := q.cq.raw.Read(q.tryPark)
	q.parked.Store(false)
	switch {
	case err == nil || q.stopped.Load():
	case errors.Is(err, os.ErrDeadlineExceeded):
		_ = q.cq.file.SetReadDeadline(never)
	default: // the channel reports an error only when its device has gone
		q.fail(verbs.ErrDeviceRemoved)
		<-q.done
	}
}

// parkOrPoll returns false when it is safe to sleep until the file wakes.
func (q *queuePair) parkOrPoll(uintptr) bool {
	if q.interrupted.Load() || q.stopped.Load() {
		return true
	}
	q.pollMu.Lock()
	defer q.pollMu.Unlock()
	// Before the first sleep, Wait has only just polled.
	woken := q.slept
	q.slept = true
	return len(q.ready) > 0 || woken && q.fetch() || !q.frozen && q.cq.arm() && q.fetch()
}

func (q *queuePair) Interrupt() {
	q.interrupted.Store(true)
	q.wake()
}

// wake makes a parked Wait look at the flags again.
func (q *queuePair) wake() {
	if q.parked.Load() {
		_ = q.cq.file.SetReadDeadline(longAgo)
	}
}
