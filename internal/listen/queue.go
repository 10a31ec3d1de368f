package listen

import (
	"net"
	"os"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/ring"
	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
)

// An acceptQueue holds the connections that wait for Accept. A handshake reserves
// its place first, so the backlog also bounds the handshakes in progress.
type acceptQueue[C any] struct {
	backlog int

	mu       sync.Mutex
	changed  sync.Cond
	ready    ring.Queue[C]
	reserved int // the connections in ready, and the handshakes in progress
	deadline progress.Deadline
	closed   bool
}

func newAcceptQueue[C any](backlog int) *acceptQueue[C] {
	q := &acceptQueue[C]{backlog: backlog}
	q.changed.L = &q.mu
	return q
}

// Lock, Unlock and Wake implement progress.Waker, for the deadline's timer.
func (q *acceptQueue[C]) Lock()   { q.mu.Lock() }
func (q *acceptQueue[C]) Unlock() { q.mu.Unlock() }
func (q *acceptQueue[C]) Wake()   { q.changed.Broadcast() }

// reserve takes a place, unless the backlog is full. The caller must go on to call
// either release or push.
func (q *acceptQueue[C]) reserve() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.reserved >= q.backlog {
		return false
	}
	q.reserved++
	return true
}

// release gives up the place of a handshake that failed.
func (q *acceptQueue[C]) release() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.reserved--
}

// push puts c in its reserved place. If the queue is closed it returns false, and
// c remains the caller's.
func (q *acceptQueue[C]) push(c C) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		q.reserved--
		return false
	}
	q.ready.Push(c)
	q.changed.Signal()
	return true
}

// pop waits for the oldest connection, and frees its place.
func (q *acceptQueue[C]) pop() (C, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	var zero C
	for {
		switch {
		case q.closed:
			return zero, net.ErrClosed
		case q.deadline.Expired():
			return zero, os.ErrDeadlineExceeded
		case q.ready.Len() > 0:
			c := q.ready.Pop()
			q.ready.Shrink()
			q.reserved--
			return c, nil
		}
		q.changed.Wait()
	}
}

func (q *acceptQueue[C]) setDeadline(t time.Time) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return net.ErrClosed
	}
	q.deadline.Set(q, t)
	return nil
}

// close makes pop fail, and returns the connections that were waiting. It fails if
// the queue is already closed.
func (q *acceptQueue[C]) close() (waiting []C, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return nil, net.ErrClosed
	}
	q.closed = true
	for q.ready.Len() > 0 {
		waiting = append(waiting, q.ready.Pop())
	}
	q.deadline.Set(q, time.Time{})
	q.changed.Broadcast()
	return waiting, nil
}
