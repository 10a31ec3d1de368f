package softiwarp

import (
	"errors"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// fail ends the connection for a cause, unless it has one already.
func (q *qp) fail(cause error) {
	q.tx.mu.Lock()
	defer q.tx.mu.Unlock()
	if !q.tx.stopped {
		// TCP may have delivered what a flush waits for, unless that was refused.
		if e, ok := errors.AsType[*terminateError](cause); !ok || !e.remote {
			q.retire()
		}
		q.stop(cause)
	}
}

// stop is fail for a caller that holds tx.mu. What has been framed still goes
// out, then a Terminate if the peer is to blame, then TCP's FIN.
func (q *qp) stop(cause error) {
	t := &q.tx
	t.stopped, t.cause = true, cause
	t.works, t.pieces, t.responses, t.next = ring[work]{}, ring[[]byte]{}, ring[response]{}, 0
	q.watch.stop()

	if q.sock != nil {
		if e, ok := errors.AsType[*terminateError](cause); ok && !e.remote {
			t.farewell, t.used = e.frame(q.terms.useCRC), true
		}
		q.sayFarewell()
	}

	q.mu.Lock()
	q.cause, q.recvs, q.sinks = cause, bufferQueue{}, bufferQueue{}
	abort := q.abort
	q.mu.Unlock()
	q.failed.Store(true)
	q.wakeWaiter()
	signal(q.opening)
	if abort != nil {
		abort()
	}
}

func (q *qp) sayFarewell() {
	t := &q.tx
	if t.flushing {
		return
	}
	if t.farewell != nil && t.unsent == nil {
		n, err := q.sock.writeNow([][]byte{t.farewell})
		if t.farewell = t.farewell[n:]; len(t.farewell) == 0 || err != nil {
			t.farewell = nil
		}
	}
	if t.flushing = t.farewell != nil || t.unsent != nil; t.flushing {
		go t.flusher()
	} else {
		q.sendFIN()
	}
}

// sendFIN fails only on a dead connection, which needs none.
func (q *qp) sendFIN() { _ = q.sock.CloseWrite() }

// release gives up the socket of a queue pair that has stopped. Once it returns,
// no posted buffer is touched.
func (q *qp) release() {
	q.rx.mu.Lock()
	q.rx.recv.close()
	q.rx.sink.close()
	q.rx.held = nil
	first := !q.rx.released
	q.rx.released = true
	q.rx.mu.Unlock()
	if !first || !q.isOpen.Load() {
		return
	}
	q.tx.mu.Lock()
	cause := q.tx.cause
	q.tx.mu.Unlock()
	e, terminated := errors.AsType[*terminateError](cause)
	switch {
	case terminated && !e.remote:
		go q.linger()
	case errors.Is(cause, verbs.ErrPeerLost):
		// A peer that still hears us learns at once, and TCP stops resending.
		q.sock.resetOnClose()
		q.closeSocket()
	case terminated, errors.Is(cause, verbs.ErrDisconnected):
		q.closeSocket()
	case q.allDelivered() && q.discard() <= 0:
		q.closeSocket()
	default:
		go q.linger()
	}
}

// allDelivered reports whether the peer's TCP is known to have all that was
// framed.
func (q *qp) allDelivered() bool {
	t := &q.tx
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.flushing {
		return false
	}
	if !t.used {
		return true
	}
	n, err := q.sock.unacknowledged()
	return err == nil && n <= finLen
}

func (q *qp) closeSocket() {
	q.tx.mu.Lock()
	q.tx.closed = true
	q.tx.mu.Unlock()
	q.sock.Close()
}

// discard drops some input and returns its size, or -1 at the end of input.
func (q *qp) discard() int {
	k := borrow(stageSize)
	defer k.release()
	n, err := q.sock.readNow(nil, k.b)
	if err != nil {
		return -1
	}
	return n
}

// linger discards input until the peer has all our output or has gone, for at
// most the failure timeout. Input that met a closed socket would draw a reset,
// which destroys what TCP has yet to deliver.
func (q *qp) linger() {
	const interval = 50 * time.Millisecond
	defer q.closeSocket()
	ended := false
	discard := func(uintptr) bool {
		n := q.discard()
		ended = n < 0
		return n != 0
	}
	start := time.Now()
	tick := time.AfterFunc(interval, q.sock.wake)
	defer tick.Stop()
	for {
		// A Wait that is leaving may swallow a wake, so it has to go first.
		q.waiting.Lock()
		tick.Reset(interval)
		q.sock.await(discard)
		q.waiting.Unlock()
		if age := time.Since(start); ended || age >= q.options.Timeout() || age >= interval && q.allDelivered() {
			return
		}
	}
}
