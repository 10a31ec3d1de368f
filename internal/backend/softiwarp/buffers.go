package softiwarp

import (
	"github.com/rdmaconn/rdmaconn/internal/base/ring"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A piece is the memory of one verbs.Segment. The word "segment" alone means a DDP
// segment in this package.

// pushPieces queues the memory of the segs that are not empty, and returns its size.
func pushPieces(pieces *ring.Queue[[]byte], segs []verbs.Segment) (size int) {
	for i := range segs {
		if b := segs[i].Buf; len(b) > 0 {
			pieces.Push(b)
			size += len(b)
		}
	}
	return size
}

// takePiece removes and returns up to n bytes from the first of pieces.
func takePiece(pieces *ring.Queue[[]byte], n int) []byte {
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
	id   uint64
	size int
}

// A bufferQueue holds the buffers that future messages will fill, oldest first.
type bufferQueue struct {
	buffers ring.Queue[postedBuffer]
	pieces  ring.Queue[[]byte] // the memory of all the buffers, in order
}

func (q *bufferQueue) push(id uint64, segs []verbs.Segment) {
	q.buffers.Push(postedBuffer{id: id, size: pushPieces(&q.pieces, segs)})
}

// popInto moves the oldest buffer to dst, and reports whether there was one.
func (q *bufferQueue) popInto(dst *activeBuffer) bool {
	if q.buffers.Len() == 0 {
		return false
	}
	dst.postedBuffer = q.buffers.Pop()
	dst.filled = 0
	dst.inUse = true
	for moved := 0; moved < dst.size; {
		piece := q.pieces.Pop()
		dst.pieces.Push(piece)
		moved += len(piece)
	}
	return true
}

// An activeBuffer is the buffer of a message that is arriving.
type activeBuffer struct {
	postedBuffer
	pieces ring.Queue[[]byte] // the memory that is still empty
	filled int
	inUse  bool
}

// take returns at most n of the next empty bytes, and counts them as filled.
func (b *activeBuffer) take(n int) []byte {
	piece := takePiece(&b.pieces, n)
	b.filled += len(piece)
	return piece
}

// finish drops the references to the owner's memory.
func (b *activeBuffer) finish() {
	for b.pieces.Len() > 0 {
		b.pieces.Pop()
	}
	b.inUse = false
}
