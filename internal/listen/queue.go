package listen

import (
	"context"
	"net"
	"os"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/ring"
	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
)

// A C program, or an endpoint of an earlier release, does not try again when it is told
// that the listener is busy. A request that may be from one waits a little for a place.
const (
	// maxOverflow bounds the requests that wait so.
	maxOverflow = 1024
	// maxOverflowWait bounds their wait, as does a quarter of the failure timeout.
	maxOverflowWait = 500 * time.Millisecond
)

// An acceptQueue holds the connections that wait for Accept, or the requests that wait
// for Next. A handshake reserves its place first, so the backlog also bounds the
// handshakes in progress.
type acceptQueue[C any] struct {
	// places holds one value for each entry of ready and each handshake in progress.
	places chan struct{}
	// plainPlaces does the same for plain TCP connections. Those wait for a place, and
	// would otherwise take each one that comes free from the dialers that try again.
	plainPlaces chan struct{}
	// overflow holds one value for each request that waits for a place.
	overflow chan struct{}

	mu       sync.Mutex
	changed  sync.Cond
	ready    ring.Queue[entry[C]]
	waiters  int   // the calls of pop in progress
	shortage error // what one of them is to return, or nil
	deadline progress.Deadline
	// expected counts the connections that may still be pushed once draining is set.
	expected int
	draining bool
	// closed is why pop fails from now on, or nil.
	closed error
}

// An entry is a queued connection, and the channel in which it holds a place.
type entry[C any] struct {
	conn   C
	places chan struct{}
}

func newAcceptQueue[C any](backlog int) *acceptQueue[C] {
	q := &acceptQueue[C]{
		places:      make(chan struct{}, backlog),
		plainPlaces: make(chan struct{}, backlog),
		overflow:    make(chan struct{}, maxOverflow),
	}
	q.changed.L = &q.mu
	return q
}

// Lock, Unlock and Wake implement progress.Waker, for the deadline's timer.
func (q *acceptQueue[C]) Lock()   { q.mu.Lock() }
func (q *acceptQueue[C]) Unlock() { q.mu.Unlock() }
func (q *acceptQueue[C]) Wake()   { q.changed.Broadcast() }

// reserve takes a place, unless the backlog is full. The caller must go on to call
// either release or push.
func (q *acceptQueue[C]) reserve() bool { return tryAcquire(q.places) }

// joinOverflow reports whether another request may wait for a place. If so, the caller
// must go on to call awaitPlace.
func (q *acceptQueue[C]) joinOverflow() bool { return tryAcquire(q.overflow) }

// awaitPlace is like reserve, but waits a little for a place to come free.
func (q *acceptQueue[C]) awaitPlace(ctx context.Context, failureTimeout time.Duration) bool {
	defer func() { <-q.overflow }()
	return acquire(ctx, q.places, min(failureTimeout/4, maxOverflowWait))
}

// release gives up the place of a handshake that failed.
func (q *acceptQueue[C]) release() { <-q.places }

// push puts c in its reserved place. If the queue is closed it returns false, and
// c remains the caller's.
func (q *acceptQueue[C]) push(c C) bool { return q.pushEntry(entry[C]{c, q.places}) }

func (q *acceptQueue[C]) pushEntry(e entry[C]) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed != nil {
		<-e.places
		return false
	}
	q.ready.Push(e)
	q.changed.Signal()
	return true
}

// expect announces a connection that may be pushed. It returns false if the queue is
// draining or closed. Otherwise the caller must go on to call endExpecting.
func (q *acceptQueue[C]) expect() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.draining || q.closed != nil {
		return false
	}
	q.expected++
	return true
}

func (q *acceptQueue[C]) endExpecting() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.expected--
	if q.isDrainedLocked() {
		q.changed.Broadcast()
	}
}

// drain makes pop fail once it has returned the connections that are queued or expected.
func (q *acceptQueue[C]) drain() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.draining = true
	q.changed.Broadcast()
}

// isDrained reports whether pop will return no more connections.
func (q *acceptQueue[C]) isDrained() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.closed != nil || q.isDrainedLocked()
}

func (q *acceptQueue[C]) isDrainedLocked() bool {
	return q.draining && q.expected == 0 && q.ready.Len() == 0
}

// reportShortage makes a call of pop that is waiting return err. A later call does not
// get it, because the shortage may be over by then. One that lasts is reported again.
func (q *acceptQueue[C]) reportShortage(err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.waiters > 0 {
		q.shortage = err
		q.changed.Signal()
	}
}

// pop waits for the oldest connection, and frees its place.
func (q *acceptQueue[C]) pop(ctx context.Context) (C, error) {
	stop := context.AfterFunc(ctx, func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.changed.Broadcast()
	})
	defer stop()
	q.mu.Lock()
	defer q.mu.Unlock()
	q.waiters++
	defer func() {
		q.waiters--
		q.shortage = nil
	}()
	var zero C
	for {
		switch {
		case q.closed != nil:
			return zero, q.closed
		case q.isDrainedLocked():
			return zero, net.ErrClosed
		case ctx.Err() != nil:
			q.changed.Signal() // this call may have been woken for an entry
			return zero, ctx.Err()
		case q.deadline.Expired():
			return zero, os.ErrDeadlineExceeded
		case q.ready.Len() > 0:
			e := q.ready.Pop()
			q.ready.Shrink()
			<-e.places
			if q.isDrainedLocked() {
				q.changed.Broadcast()
			}
			return e.conn, nil
		case q.shortage != nil:
			return zero, q.shortage
		}
		q.changed.Wait()
	}
}

func (q *acceptQueue[C]) setDeadline(t time.Time) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed != nil {
		return net.ErrClosed
	}
	q.deadline.Set(q, t)
	return nil
}

// close makes pop fail, and returns the connections that were waiting. It fails if
// the queue is already closed.
func (q *acceptQueue[C]) close() (waiting []C, err error) { return q.fail(net.ErrClosed) }

// fail is like close, and makes pop fail with cause.
func (q *acceptQueue[C]) fail(cause error) (waiting []C, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed != nil {
		return nil, net.ErrClosed
	}
	q.closed = cause
	for q.ready.Len() > 0 {
		waiting = append(waiting, q.ready.Pop().conn)
	}
	q.deadline.Set(q, time.Time{})
	q.changed.Broadcast()
	return waiting, nil
}
