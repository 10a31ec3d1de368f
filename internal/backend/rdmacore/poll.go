//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"errors"
	"net"
	"os"
	"sync/atomic"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/base/spin"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A probeState says whether a keepalive probe is outstanding, and what ends it.
type probeState uint8

const (
	noProbe probeState = iota
	probeNeedsCompletion
	probeNeedsTCPAck // after its completion
)

// A poller is the state of the completion queue. pollMu guards it, except for the
// last group of fields.
type poller struct {
	// ready[taken:] are the completions that the owner has not yet taken.
	ready []verbs.Completion
	taken int
	// cqClosed means that only teardown may still use the completion queue.
	cqClosed bool

	// peerAlive is set by any sign of life from the peer, and cleared by the watchdog.
	peerAlive bool
	// receivedAny is set by the first message, and stays set.
	receivedAny bool
	// wakeupPosted means that the slot reserved for sendWakeup is in use.
	wakeupPosted bool
	probe        probeState
	// probePosition is how many of the owner's requests are ahead of the probe.
	probePosition uint64
	// lastRetired and lastPosted are the send queue's counts as of the watchdog's last check.
	lastRetired, lastPosted uint64
	// awaitingTCPAck holds the IDs of the flushes and probes that the device has
	// completed and TCP has not yet acknowledged.
	awaitingTCPAck []uint64

	interrupted, parked atomic.Bool
	// shouldWakeFunc is shouldWake, bound once to save an allocation.
	shouldWakeFunc func(uintptr) bool
	// slept means that this call of park has slept. Only Wait's goroutine uses it.
	slept bool
	// policy decides whether Wait spins. Only Wait's goroutine uses it.
	policy spin.Policy
}

// pollBatchLocked moves one batch of the device's completions to q.ready, and
// reports whether there may be more. It needs q.pollMu, and may take q.sendMu.
func (q *queuePair) pollBatchLocked() bool { return !q.cqClosed && q.takeBatchLocked() }

// takeBatchLocked is pollBatchLocked without its check of q.cqClosed.
func (q *queuePair) takeBatchLocked() bool {
	wcs := q.cq.poll()
	if q.cq.err != nil {
		q.fail(q.cq.err)
	}
	for i := range wcs {
		wc := &wcs[i]
		if wc.Status != ffi.WCSuccess {
			q.fail(completionError(wc, q.dev.iwarp, &q.dev.quirks))
			continue
		}
		switch {
		case wc.ID&^idMask == tagRecv:
			q.peerAlive, q.receivedAny = true, true
			q.ready = append(q.ready, receiveCompletion(wc))
		case q.dev.quirks.usesKernelSocket && q.needsTCPAckLocked(wc.ID):
			q.deferUntilTCPAckLocked(wc.ID)
		default:
			q.completeSendLocked(wc.ID)
		}
	}
	if q.receivedAny && q.holding.Load() {
		q.postHeld()
	}
	return len(wcs) == len(q.cq.wcs)
}

// completeSendLocked handles the completion of a request on the send queue. It
// needs q.pollMu.
func (q *queuePair) completeSendLocked(id uint64) {
	position := id & idMask
	switch id &^ idMask {
	case tagSend:
		// On iWARP, most requests complete without an answer from the peer.
		q.peerAlive = q.peerAlive || !q.dev.iwarp || q.sends.awaitsPeer(position)
		q.ready = q.sends.complete(position, q.ready)
	case tagProbe:
		q.peerAlive = true
		q.probe = noProbe
		q.ready = q.sends.retire(position, q.ready)
	case tagWakeup:
		q.wakeupPosted = false
		q.ready = q.sends.retire(position, q.ready)
	}
}

func receiveCompletion(wc *ffi.WC) verbs.Completion {
	c := verbs.Completion{ID: wc.ID, Op: verbs.OpRecv, Len: wc.Length}
	switch {
	case wc.Opcode == ffi.WCRecvWriteImm:
		c.Op, c.Imm = verbs.OpRecvWriteImm, ffi.NetworkOrder(wc.Imm)
	case wc.Flags&ffi.WCHasImm != 0:
		c.Op, c.Imm = verbs.OpRecvImm, ffi.NetworkOrder(wc.Imm)
	case wc.Flags&ffi.WCHasInvalidate != 0:
		c.Op, c.Imm = verbs.OpRecvInvalidate, wc.Imm
	}
	return c
}

// drainCQ empties the completion queue into q.ready, for a goroutine other than
// the owner's. It need not wake a parked owner, because those completions have
// already raised an event.
func (q *queuePair) drainCQ() {
	q.pollMu.Lock()
	defer q.pollMu.Unlock()
	for q.pollBatchLocked() {
	}
}

// fillReadyLocked polls until there is a completion for the owner or the device
// has no more, and reports whether there is one. It needs q.pollMu.
func (q *queuePair) fillReadyLocked() bool {
	for more := true; more && len(q.ready) == 0; {
		more = q.pollBatchLocked()
	}
	return len(q.ready) > 0
}

func (q *queuePair) Poll(cs []verbs.Completion) (int, error) {
	// This is read first. Nothing is added to q.ready once the queue pair has
	// stopped, so the cause is never reported ahead of a completion.
	stopped := q.stopped()
	if stopped && q.closed.Load() {
		return 0, net.ErrClosed
	}
	q.pollMu.Lock()
	if !q.fillReadyLocked() {
		q.pollMu.Unlock()
		if stopped {
			return 0, q.err()
		}
		return 0, nil
	}
	n := copy(cs, q.ready[q.taken:])
	q.taken += n
	if q.taken == len(q.ready) {
		q.ready, q.taken = q.ready[:0], 0
	} else if q.taken > q.caps.SendDepth+q.caps.RecvDepth {
		// The slice would grow without bound if it never emptied.
		left := copy(q.ready, q.ready[q.taken:])
		q.ready, q.taken = q.ready[:left], 0
	}
	q.pollMu.Unlock()
	return n, nil
}

func (q *queuePair) Wait(cs []verbs.Completion) (int, error) {
	n, err := q.Poll(cs)
	if n == 0 && err == nil && len(cs) > 0 {
		q.policy.Fixed = q.options.BusyPoll
		q.policy.Spin(func() bool {
			n, err = q.Poll(cs)
			return n > 0 || err != nil || q.interrupted.Load()
		})
	}
	for n == 0 && err == nil && len(cs) > 0 {
		if q.interrupted.Swap(false) {
			break
		}
		q.park()
		n, err = q.Poll(cs)
	}
	return n, err
}

// park sleeps until Wait may have something to return.
func (q *queuePair) park() {
	q.slept = false
	q.parked.Store(true)
	err := q.cq.raw.Read(q.shouldWakeFunc)
	q.parked.Store(false)
	switch {
	case err == nil || q.stopped():
	case errors.Is(err, os.ErrDeadlineExceeded):
		_ = q.cq.file.SetReadDeadline(noDeadline)
	default: // the channel reports an error only when its device has gone
		q.fail(verbs.ErrDeviceRemoved)
		<-q.done
	}
}

// shouldWake is called by Go's poller before each sleep in park. It returns false
// if it is safe to sleep until the file is readable.
func (q *queuePair) shouldWake(uintptr) bool {
	if q.interrupted.Load() || q.stopped() {
		return true
	}
	q.pollMu.Lock()
	defer q.pollMu.Unlock()
	woken := q.slept
	q.slept = true
	if len(q.ready) > 0 {
		return true
	}
	// Before the first sleep there is no need to poll, since Wait has just done so.
	if woken && q.fillReadyLocked() {
		return true
	}
	if q.cqClosed || !q.cq.arm() {
		return false
	}
	return q.fillReadyLocked()
}

func (q *queuePair) Interrupt() {
	q.interrupted.Store(true)
	q.wake()
}

// wake makes a parked Wait check its conditions again.
func (q *queuePair) wake() {
	if q.parked.Load() {
		_ = q.cq.file.SetReadDeadline(pastDeadline)
	}
}
