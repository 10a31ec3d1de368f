package shm

import (
	"errors"
	"fmt"
	"net"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/base/ring"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A connection ends in two steps. stop records the cause, and tells the peer. Then release,
// which the next Poll or Close calls, unmaps the memory and closes the socket. The peer has
// its own mapping, so it can still read what was sent.

// An endCode says why an end has stopped. Zero means that it has not.
type endCode uint32

const (
	endClosed endCode = iota + 1
	endAccess
	endProtocol
)

var (
	errPeerExited   = fmt.Errorf("%w: its process has exited", verbs.ErrDisconnected)
	errPeerAccess   = fmt.Errorf("%w by the peer: a key, a range or a right was wrong", verbs.ErrAccess)
	errPeerProtocol = fmt.Errorf("%w: the peer refused a message, perhaps for want of a receive that was large enough",
		verbs.ErrProtocol)
)

// peerEnded returns the error for what is known of the peer's end, or nil if it carries on.
func peerEnded(code endCode, hungUp bool) error {
	if code == 0 && !hungUp {
		return nil
	}
	orderForRaceDetector()
	switch code {
	case 0:
		return errPeerExited
	case endAccess:
		return errPeerAccess
	case endProtocol:
		return errPeerProtocol
	}
	return verbs.ErrDisconnected
}

func endCodeOf(cause error) endCode {
	switch {
	case errors.Is(cause, verbs.ErrAccess):
		return endAccess
	case errors.Is(cause, verbs.ErrProtocol):
		return endProtocol
	}
	return endClosed
}

// Close implements verbs.QP.
func (q *qp) Close() error {
	t := &q.tx
	t.mu.Lock()
	q.stop(net.ErrClosed)
	q.mu.Lock()
	q.cause = net.ErrClosed
	q.mu.Unlock()
	t.written = ring.Queue[outcome]{}
	t.hasCompletions.Store(false)
	t.mu.Unlock()
	q.release()
	return nil
}

// stop ends the connection with cause, unless it has ended already. The caller holds tx.mu.
func (q *qp) stop(cause error) {
	if q.failed.Load() {
		return
	}
	t := &q.tx
	t.requests = ring.Queue[workRequest]{}
	t.pieces = ring.Queue[[]byte]{}
	t.responses = ring.Queue[header]{}
	if t.trimmer != nil {
		t.trimmer.Stop()
	}
	if q.isOpen.Load() {
		orderForRaceDetector()
		q.own.ended.Store(uint32(endCodeOf(cause)))
	}

	q.mu.Lock()
	q.cause = cause
	cancelHandshake := q.cancelHandshake
	q.mu.Unlock()
	q.failed.Store(true)
	q.waiter.wakeUnopened()
	if cancelHandshake != nil {
		cancelHandshake()
	}
}

// release frees what a queue pair that has stopped holds. Once it returns, no posted buffer
// is touched.
func (q *qp) release() {
	q.rx.mu.Lock()
	q.tx.mu.Lock()
	holds := q.isOpen.Load() && !q.released
	q.released = true
	q.rx.recv.Finish()
	q.rx.sink.Finish()
	q.mu.Lock()
	q.recvs, q.sinks = softmem.BufferQueue{}, softmem.BufferQueue{}
	q.mu.Unlock()
	q.tx.mu.Unlock()
	q.rx.mu.Unlock()
	if holds {
		// Closing waits for a Wait that is parked, which may need rx.mu in order to return.
		q.sock.close()
		q.memory.unmap()
	}
}
