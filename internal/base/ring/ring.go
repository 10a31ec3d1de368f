// Package ring provides a first-in, first-out queue in a circular buffer.
package ring

import "math/bits"

// minCapacity is the size of the first buffer, which Shrink never frees.
const minCapacity = 2

// A Queue grows on demand, so a deep queue costs nothing until it is used. The
// zero value is an empty queue. It is not safe for concurrent use.
type Queue[T any] struct {
	slots []T // the length is zero or a power of two
	head  int
	n     int
}

// Len returns the number of elements.
func (q *Queue[T]) Len() int { return q.n }

// At returns the element at position i, where 0 is the oldest. The pointer is
// valid until the queue grows.
func (q *Queue[T]) At(i int) *T { return &q.slots[(q.head+i)&(len(q.slots)-1)] }

// Push adds v as the newest element.
func (q *Queue[T]) Push(v T) {
	if q.n == len(q.slots) {
		q.Grow(1)
	}
	*q.At(q.n) = v
	q.n++
}

// Extend adds an element and returns it for the caller to fill in. It may hold
// what Discard left there, which lets the caller reuse memory that it points to.
func (q *Queue[T]) Extend() *T {
	if q.n == len(q.slots) {
		q.Grow(1)
	}
	q.n++
	return q.At(q.n - 1)
}

// Pop removes and returns the oldest element. The queue must not be empty.
func (q *Queue[T]) Pop() T {
	var zero T
	slot := &q.slots[q.head]
	v := *slot
	*slot = zero
	q.Discard()
	return v
}

// Discard removes the oldest element without clearing its slot. The queue must
// not be empty.
func (q *Queue[T]) Discard() {
	q.head = (q.head + 1) & (len(q.slots) - 1)
	q.n--
}

// Grow makes room for n more elements.
func (q *Queue[T]) Grow(n int) {
	if q.n+n <= len(q.slots) {
		return
	}
	slots := make([]T, max(minCapacity, 1<<bits.Len(uint(q.n+n-1))))
	copied := copy(slots, q.slots[q.head:])
	copy(slots[copied:], q.slots[:q.head])
	q.slots, q.head = slots, 0
}

// Shrink frees the buffer of a queue that has grown and is now empty.
func (q *Queue[T]) Shrink() {
	if q.n == 0 && len(q.slots) > minCapacity {
		*q = Queue[T]{}
	}
}
