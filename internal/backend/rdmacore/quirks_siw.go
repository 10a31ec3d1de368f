//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"bytes"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// These are the workarounds for siw that take more than a line. The type quirks
// says which devices get them.

// createPaddingCQ creates a completion queue that is never used, and returns 0 if
// it cannot.
//
// siw numbers the pages of a context's queues from 0, and its library mistakes
// page 144 for a failure. That is permanent: the queue is destroyed, and the next
// one gets the same page. This queue is large enough to cover that page.
func createPaddingCQ(ctx *ffi.Context) uintptr {
	const entries = 1 << 15
	cq, _ := ffi.CreateCQ(ctx, entries, nil, 0)
	return cq
}

const (
	// An acceptor with acceptorSendsEarly holds its sends until a message has
	// arrived, or for maxSendHold.
	maxSendHold = 50 * time.Millisecond

	// A dialer with peerMayMissFirstFrame sends empty Writes until a message has
	// arrived, after delays that grow from firstWakeupDelay to maxWakeupDelay. The
	// acceptor misses all that arrive before its rdma_accept returns, which can take
	// seconds on a loaded machine.
	firstWakeupDelay = 10 * time.Millisecond
	maxWakeupDelay   = 16 * time.Second
)

// startFirstFrameTimerLocked starts whichever of those two workarounds a new
// connection needs. It needs q.mu.
func (q *queuePair) startFirstFrameTimerLocked(r role) {
	switch {
	case q.holding.Load():
		q.startTimer = time.AfterFunc(maxSendHold, q.holdExpired)
	case r == dialer && q.dev.quirks.peerMayMissFirstFrame:
		q.scheduleWakeupLocked(firstWakeupDelay)
	}
}

// holdLocked keeps a copy of wrs for postHeld. It needs q.sendMu.
func (q *queuePair) holdLocked(wrs []verbs.SendWR) {
	for _, wr := range wrs {
		wr.Segments = slices.Clone(wr.Segments)
		if wr.Flags&verbs.Inline != 0 {
			for i := range wr.Segments {
				wr.Segments[i].Buf = bytes.Clone(wr.Segments[i].Buf)
			}
		}
		q.held = append(q.held, wr)
	}
}

// postHeld posts the requests that were held, and reports whether this call was
// the one that ended the hold.
func (q *queuePair) postHeld() bool {
	q.sendMu.Lock()
	defer q.sendMu.Unlock()
	held := q.held
	q.held = nil
	if len(held) > 0 && !q.failed() {
		_ = q.postLocked(held)
	}
	return q.holding.Swap(false)
}

// holdExpired stops waiting for the dialer to send first. The dialer may have
// sent a frame that siw left unread, so it also posts a Read, whose response makes
// siw read the socket again.
func (q *queuePair) holdExpired() {
	if !q.postHeld() || !q.canRead {
		return
	}
	if socket := q.proofs.socket(); socket != nil {
		if state, ok := socket.state(); ok && state.unread == 0 {
			return
		}
	}
	q.pollMu.Lock()
	defer q.pollMu.Unlock()
	q.sendMu.Lock()
	defer q.sendMu.Unlock()
	q.sendProbeLocked(&q.proofs.read)
}

// scheduleWakeupLocked needs q.mu.
func (q *queuePair) scheduleWakeupLocked(delay time.Duration) {
	q.startTimer = time.AfterFunc(delay, func() { q.sendWakeup(delay) })
}

// sendWakeup posts an empty Write, so that the acceptor reads its socket again.
func (q *queuePair) sendWakeup(waited time.Duration) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.pollMu.Lock()
	defer q.pollMu.Unlock()
	q.sendMu.Lock()
	defer q.sendMu.Unlock()
	if q.receivedAny || q.failed() {
		return
	}
	if !q.wakeupPosted && q.sends.posted.Load() > 0 {
		q.wakeupPosted = true
		q.postInternalLocked(tagWakeup, &q.proofs.emptyWrite)
	}
	if delay := 4 * waited; delay <= maxWakeupDelay {
		q.scheduleWakeupLocked(delay)
	}
}

// These calls can block for long, so they do not share the slots of other calls.
var (
	// slowConnects bounds the calls of rdma_connect that wait for TCP.
	slowConnects = make(ffi.Limiter, 64)
	// slowDestroys bounds the calls of rdma_destroy_id that wait for the end of an
	// iWARP handshake.
	slowDestroys = make(ffi.Limiter, 64)
)

// A backgroundConnect is an rdma_connect on a thread of its own, where a signal
// can interrupt it. It is for a device with connectBlocks.
type backgroundConnect struct {
	thread atomic.Int32 // the thread's ID, or zero outside the call
	done   chan struct{}
}

// connectInBackground starts rdma_connect. A failure ends the identifier.
func (id *cmID) connectInBackground(param *ffi.ConnParam) *backgroundConnect {
	call := &backgroundConnect{done: make(chan struct{})}
	go func() {
		defer close(call.done)
		defer id.ackHeldEvent()
		if !slowConnects.Acquire(id.ended) {
			return
		}
		defer slowConnects.Release()
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		call.thread.Store(int32(unix.Gettid()))
		errno := ffi.ConnectUnlimited(id.raw, param)
		call.thread.Store(0)
		if errno != 0 {
			id.end(id.dev.tcpConnectError(errno))
		}
	}()
	return call
}

// abortHandshake destroys an iWARP identifier in mid-handshake. call may be nil.
//
// rdma_destroy_id first makes the kernel forget the identifier, and then waits for
// rdma_connect. A signal restarts rdma_connect, which finds the identifier gone.
// The signal is SIGURG, which Go takes for a harmless request to preempt. The held
// event keeps librdmacm from freeing memory that rdma_connect still uses.
func (id *cmID) abortHandshake(call *backgroundConnect) {
	const firstDelay, maxDelay = time.Millisecond, 250 * time.Millisecond
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() {
		id.unregister()
		ffi.DestroyIDLimited(id.raw, slowDestroys)
	})
	if call == nil {
		return
	}
	for delay := firstDelay; ; delay = backoff.Next(delay, firstDelay, maxDelay) {
		select {
		case <-call.done:
			return
		case <-time.After(delay):
			if thread := call.thread.Load(); thread != 0 {
				_ = unix.Tgkill(unix.Getpid(), int(thread), unix.SIGURG)
			}
		}
	}
}
