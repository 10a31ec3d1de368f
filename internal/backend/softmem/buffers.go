package softmem

import (
	"fmt"

	"github.com/rdmaconn/rdmaconn/internal/base/ring"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A piece is the memory of one verbs.Segment.

// PushPieces queues the memory of the segs that are not empty, and returns its size.
func PushPieces(pieces *ring.Queue[[]byte], segs []verbs.Segment) (size int) {
	for i := range segs {
		if b := segs[i].Buf; len(b) > 0 {
			pieces.Push(b)
			size += len(b)
		}
	}
	return size
}

// TakePiece removes and returns up to n bytes from the first of pieces.
func TakePiece(pieces *ring.Queue[[]byte], n int) []byte {
	first := pieces.At(0)
	if len(*first) <= n {
		return pieces.Pop()
	}
	b := (*first)[:n]
	*first = (*first)[n:]
	return b
}

// A postedBuffer describes a posted receive or the sink of a posted Read.
type postedBuffer struct {
	ID   uint64
	Size int
}

// A BufferQueue holds the buffers that future messages will fill, oldest first. Its user
// provides the locking.
type BufferQueue struct {
	buffers ring.Queue[postedBuffer]
	pieces  ring.Queue[[]byte] // the memory of all the buffers, in order
}

// Push adds one buffer.
func (q *BufferQueue) Push(id uint64, segs []verbs.Segment) {
	q.buffers.Push(postedBuffer{ID: id, Size: PushPieces(&q.pieces, segs)})
}

// PushReceives adds the buffers of wrs, unless there would then be more than depth.
func (q *BufferQueue) PushReceives(wrs []verbs.RecvWR, depth int) error {
	if n := q.buffers.Len() + len(wrs); n > depth {
		return fmt.Errorf("%d receives posted, over the queue's depth of %d", n, depth)
	}
	q.buffers.Grow(len(wrs))
	if len(wrs) > 0 && len(wrs[0].Segments) > 0 {
		q.pieces.Grow(len(wrs))
	}
	for i := range wrs {
		q.Push(wrs[i].ID, wrs[i].Segments)
	}
	return nil
}

// PopInto moves the oldest buffer to dst, and reports whether there was one.
func (q *BufferQueue) PopInto(dst *ActiveBuffer) bool {
	if q.buffers.Len() == 0 {
		return false
	}
	dst.postedBuffer = q.buffers.Pop()
	dst.Filled = 0
	dst.InUse = true
	for moved := 0; moved < dst.Size; {
		piece := q.pieces.Pop()
		dst.pieces.Push(piece)
		moved += len(piece)
	}
	return true
}

// An ActiveBuffer is the buffer of a message that is arriving.
type ActiveBuffer struct {
	postedBuffer
	pieces ring.Queue[[]byte] // the memory that is still empty
	Filled int
	InUse  bool
}

// Next returns the next empty bytes that are contiguous. There must be some.
func (b *ActiveBuffer) Next() []byte { return *b.pieces.At(0) }

// Advance counts the first n bytes of Next as filled.
func (b *ActiveBuffer) Advance(n int) { b.Filled += len(TakePiece(&b.pieces, n)) }

// Fill stores p, for which there must be room.
func (b *ActiveBuffer) Fill(p []byte) {
	for len(p) > 0 {
		n := copy(b.Next(), p)
		b.Advance(n)
		p = p[n:]
	}
}

// Finish drops the references to the owner's memory.
func (b *ActiveBuffer) Finish() {
	for b.pieces.Len() > 0 {
		b.pieces.Pop()
	}
	b.InUse = false
}
