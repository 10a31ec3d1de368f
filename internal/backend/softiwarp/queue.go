package softiwarp

import (
	"math/bits"
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A ring is a queue that grows on demand, so that a deep one costs nothing
// until it is used.
type ring[T any] struct {
	items   []T // its length is a power of two
	head, n int
}

func (r *ring[T]) at(i int) *T { return &r.items[(r.head+i)&(len(r.items)-1)] }

func (r *ring[T]) push(v T) {
	if r.n == len(r.items) {
		r.reserve(1)
	}
	*r.at(r.n) = v
	r.n++
}

// reserve makes room for n more items.
func (r *ring[T]) reserve(n int) {
	if r.n+n <= len(r.items) {
		return
	}
	items := make([]T, max(4, 1<<bits.Len(uint(r.n+n-1))))
	for i := range r.n {
		items[i] = *r.at(i)
	}
	r.items, r.head = items, 0
}

func (r *ring[T]) pop() (v T) {
	p := r.at(0)
	v, *p = *p, v
	r.head = (r.head + 1) & (len(r.items) - 1)
	r.n--
	return v
}

// A bufferQueue holds the memory in which coming messages will land.
type bufferQueue struct {
	buffers ring[buffer]
	pieces  ring[[]byte]
}

type buffer struct {
	id   uint64
	size int
}

func (q *bufferQueue) push(id uint64, segs []verbs.Segment) {
	q.buffers.push(buffer{id, pushPieces(&q.pieces, segs)})
}

// pushPieces queues the segments that are not empty and returns their size.
func pushPieces(pieces *ring[[]byte], segs []verbs.Segment) (size int) {
	for i := range segs {
		if b := segs[i].Buf; len(b) > 0 {
			pieces.push(b)
			size += len(b)
		}
	}
	return size
}

// takePiece removes up to n bytes from the first of pieces.
func takePiece(pieces *ring[[]byte], n int) []byte {
	p := pieces.at(0)
	if len(*p) <= n {
		return pieces.pop()
	}
	b := (*p)[:n]
	*p = (*p)[n:]
	return b
}

// open moves the oldest buffer to l, and reports whether there was one.
func (q *bufferQueue) open(l *landing) bool {
	if q.buffers.n == 0 {
		return false
	}
	l.buffer, l.filled, l.open = q.buffers.pop(), 0, true
	for n := 0; n < l.size; {
		b := q.pieces.pop()
		l.pieces.push(b)
		n += len(b)
	}
	return true
}

// A landing is the buffer of a message that is arriving.
type landing struct {
	buffer
	pieces ring[[]byte] // what is still empty
	filled int
	open   bool
}

// fill returns the next bytes of l, at most n, and counts them as filled.
func (l *landing) fill(n int) []byte {
	b := takePiece(&l.pieces, n)
	l.filled += len(b)
	return b
}

func (l *landing) close() {
	for l.pieces.n > 0 {
		l.pieces.pop()
	}
	l.open = false
}

// blocks holds spare memory by size, in powers of two. Connections borrow what
// is large, so that idle ones stay small.
var blocks [bits.UintSize]sync.Pool

// A block is borrowed memory.
type block struct{ b []byte }

// borrow returns a block of n bytes, whose contents are left over.
func borrow(n int) *block {
	class := bits.Len(uint(max(n, 64) - 1))
	k, _ := blocks[class].Get().(*block)
	if k == nil {
		k = &block{make([]byte, 1<<class)}
	}
	k.b = k.b[:n]
	return k
}

func (k *block) release() { blocks[bits.Len(uint(cap(k.b)-1))].Put(k) }
