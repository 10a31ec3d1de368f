// Package eventqueue delivers events to a user's callback in order, from a
// goroutine that holds no lock, so that the callback may block or call back in.
package eventqueue

import (
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/base/ring"
)

// Overflow says which event is lost when a queue is full.
type Overflow uint8

// The overflow policies.
const (
	DropNewest Overflow = iota
	DropOldest
)

// A Queue holds events until its callback takes them. It has a goroutine only
// while there are events. It is safe for concurrent use, and Push may be called
// with any lock held.
type Queue[E any] struct {
	deliver  func(E)
	limit    int
	overflow Overflow

	mu         sync.Mutex
	waiting    ring.Queue[E]
	delivering bool
}

// New returns a queue that calls deliver, and in which at most limit events wait.
// The limit must be positive.
func New[E any](deliver func(E), limit int, overflow Overflow) *Queue[E] {
	return &Queue[E]{deliver: deliver, limit: limit, overflow: overflow}
}

// Push queues e without blocking, and reports whether an event was lost.
func (q *Queue[E]) Push(e E) (dropped bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.waiting.Len() >= q.limit {
		if q.overflow == DropNewest {
			return true
		}
		q.waiting.Pop()
		dropped = true
	}
	q.waiting.Push(e)
	if !q.delivering {
		q.delivering = true
		go q.run()
	}
	return dropped
}

func (q *Queue[E]) run() {
	for {
		e, ok := q.next()
		if !ok {
			return
		}
		q.deliver(e)
	}
}

// next takes the oldest event. If there is none, the calling goroutine must end.
func (q *Queue[E]) next() (e E, ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.waiting.Len() == 0 {
		q.waiting.Shrink()
		q.delivering = false
		return e, false
	}
	return q.waiting.Pop(), true
}
