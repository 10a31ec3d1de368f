package rc

import (
	"math/bits"
	"sync"
)

// A ring is a queue that grows on demand, so that an idle queue pair costs what
// it holds and not what it could hold.
type ring[T any] struct {
	buf     []T // its length is a power of two
	head, n int
}

func (r *ring[T]) at(i int) *T { return &r.buf[(r.head+i)&(len(r.buf)-1)] }

// push adds an element, which still holds whatever was there before.
func (r *ring[T]) push() *T {
	if r.n == len(r.buf) {
		buf := make([]T, max(2*r.n, 2))
		copy(buf[copy(buf, r.buf[r.head:]):], r.buf[:r.head])
		r.buf, r.head = buf, 0
	}
	r.n++
	return r.at(r.n - 1)
}

func (r *ring[T]) pop() {
	r.head = (r.head + 1) & (len(r.buf) - 1)
	r.n--
}

// trim frees the memory of an empty ring that has grown.
func (r *ring[T]) trim() {
	if r.n == 0 && len(r.buf) > 2 {
		*r = ring[T]{}
	}
}

// Copies of inline data come from pools of buffers whose sizes are powers of two.
const (
	minCopyShift = 7
	maxCopyShift = 20
)

var copies [maxCopyShift + 1]sync.Pool

func copyShift(n int) int { return max(bits.Len(uint(n-1)), minCopyShift) }

func getCopy(n int) *[]byte {
	shift := copyShift(n)
	if b, ok := copies[shift].Get().(*[]byte); ok {
		return b
	}
	b := make([]byte, 1<<shift)
	return &b
}

func putCopy(b *[]byte) { copies[copyShift(len(*b))].Put(b) }
