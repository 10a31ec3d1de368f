package softiwarp

import (
	"errors"
	"net"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
	"github.com/rdmaconn/rdmaconn/internal/base/ring"
	"github.com/rdmaconn/rdmaconn/internal/base/wakeup"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/liveness"
)

// A connection ends in two steps. stop ends sending, and records the cause. Then
// release, which the next Poll or Close calls, ends receiving and closes the socket.

// Close implements verbs.QP.
func (q *qp) Close() error {
	q.fail(net.ErrClosed)
	q.mu.Lock()
	q.cause = net.ErrClosed
	q.completions = ring.Queue[verbs.Completion]{}
	q.mu.Unlock()
	q.release()
	return nil
}

// fail ends the connection with cause, unless it has already ended.
func (q *qp) fail(cause error) {
	q.tx.mu.Lock()
	defer q.tx.mu.Unlock()
	if q.tx.stopped() {
		return
	}
	// A flush may still complete, if TCP has delivered what it waits for. It must
	// not if the peer sent a Terminate, since the peer may have refused that data.
	if e, ok := errors.AsType[*terminateError](cause); !ok || !e.remote {
		q.completeFinished()
	}
	q.stop(cause)
}

// stop ends the connection with cause. What has been framed still goes out, then a
// Terminate if the peer broke the protocol, then TCP's FIN. The caller holds tx.mu.
func (q *qp) stop(cause error) {
	t := &q.tx
	cause = explainSilence(cause, q.info.Local.Addr())
	t.state = sendStopped
	t.cause = cause
	t.requests = ring.Queue[workRequest]{}
	t.nextToFrame = 0
	t.pieces = ring.Queue[[]byte]{}
	t.responses = ring.Queue[readResponse]{}
	q.stopTimers()

	if q.sock != nil {
		q.leavePath()
		if e, ok := errors.AsType[*terminateError](cause); ok && !e.remote {
			t.terminate = e.fpdu(q.negotiated.useCRC)
			t.hadTraffic = true
		}
		q.finishOutput()
	}

	q.mu.Lock()
	q.cause = cause
	q.recvs = softmem.BufferQueue{}
	q.sinks = softmem.BufferQueue{}
	cancelHandshake := q.cancelHandshake
	q.mu.Unlock()
	q.failed.Store(true)
	q.wakeWaiter()
	wakeup.Send(q.waiter.wakeUnopened)
	if cancelHandshake != nil {
		cancelHandshake()
	}
}

// finishOutput sends the last output and the FIN of a stopped sender, or leaves
// them to the background writer if the socket is full. The caller holds tx.mu.
func (q *qp) finishOutput() {
	t := &q.tx
	if t.writerRunning {
		return
	}
	if t.terminate != nil && t.unsent == nil {
		n, err := q.sock.writeNow([][]byte{t.terminate})
		t.terminate = t.terminate[n:]
		if len(t.terminate) == 0 || err != nil {
			t.terminate = nil
		}
	}
	if t.terminate == nil && t.unsent == nil {
		q.sendFIN()
		return
	}
	t.writerRunning = true
	go t.writer()
}

// sendFIN ignores errors: they occur only on a dead connection, which needs no FIN.
func (q *qp) sendFIN() { _ = q.sock.CloseWrite() }

// release closes the socket of a queue pair that has stopped, now or after
// lingering. Once it returns, no posted buffer is touched.
func (q *qp) release() {
	q.rx.mu.Lock()
	q.rx.recv.Finish()
	q.rx.sink.Finish()
	q.rx.fpdu.unverified = nil
	alreadyReleased := q.rx.released
	q.rx.released = true
	q.rx.mu.Unlock()
	if alreadyReleased || !q.isOpen.Load() {
		return
	}
	q.tx.mu.Lock()
	cause := q.tx.cause
	q.tx.mu.Unlock()
	e, terminated := errors.AsType[*terminateError](cause)
	switch {
	case terminated && !e.remote:
		q.startLinger() // so that the peer gets the Terminate
	case errors.Is(cause, verbs.ErrPeerLost):
		// A reset stops TCP's retransmissions, and tells the peer at once if it
		// can still be reached.
		q.sock.resetOnClose()
		q.closeSocket()
	case terminated, errors.Is(cause, verbs.ErrDisconnected):
		q.closeSocket()
	case q.allDelivered() && q.discardInput() <= 0:
		q.closeSocket()
	default:
		q.startLinger()
	}
}

func (q *qp) closeSocket() {
	q.tx.mu.Lock()
	q.tx.state = sendClosed
	// TCP goes on with what it holds, and nothing watches it any longer.
	q.setTCPLimit(min(q.watchdog.tcpLimit, liveness.StallLimit(q.watchdog.retransmit)))
	q.tx.mu.Unlock()
	q.sock.Close()
}

// discardInput drops some input and returns its size, or -1 at the end of input.
func (q *qp) discardInput() int {
	buf := bufpool.Get(bounceBufferSize)
	defer buf.Release()
	n, err := q.sock.readNow(nil, buf.Bytes)
	if err != nil {
		return -1
	}
	return n
}
