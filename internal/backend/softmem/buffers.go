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

// A bufferRun is count buffers of one size, whose IDs follow each other. The first is described.
type bufferRun struct {
	postedBuffer
	count int
}

// A BufferQueue holds the buffers that future messages will fill, oldest first. Its user
// provides the locking.
//
// A stream posts a hundred buffers that are alike and lie end to end. They are kept as one run
// and one piece, so that an idle connection stays small.
type BufferQueue struct {
	runs   ring.Queue[bufferRun]
	pieces ring.Queue[[]byte] // the memory of all the buffers, in order
	count  int
}

// Len returns the number of buffers.
func (q *BufferQueue) Len() int { return q.count }

// Push adds one buffer.
func (q *BufferQueue) Push(id uint64, segs []verbs.Segment) {
	size := 0
	for i := range segs {
		if b := segs[i].Buf; len(b) > 0 {
			q.pushPiece(b)
			size += len(b)
		}
	}
	q.count++
	if n := q.runs.Len(); n > 0 {
		if last := q.runs.At(n - 1); last.Size == size && last.ID+uint64(last.count) == id {
			last.count++
			return
		}
	}
	q.runs.Push(bufferRun{postedBuffer{ID: id, Size: size}, 1})
}

// pushPiece adds b to the last piece if it follows that in memory, and otherwise as a new one.
func (q *BufferQueue) pushPiece(b []byte) {
	if n := q.pieces.Len(); n > 0 {
		last := q.pieces.At(n - 1)
		if spare := (*last)[len(*last):cap(*last)]; len(spare) >= len(b) && &spare[0] == &b[0] {
			*last = (*last)[:len(*last)+len(b)]
			return
		}
	}
	q.pieces.Push(b)
}

// PushReceives adds the buffers of wrs, unless there would then be more than depth.
func (q *BufferQueue) PushReceives(wrs []verbs.RecvWR, depth int) error {
	if n := q.count + len(wrs); n > depth {
		return fmt.Errorf("%d receives posted, over the queue's depth of %d", n, depth)
	}
	for i := range wrs {
		q.Push(wrs[i].ID, wrs[i].Segments)
	}
	return nil
}

// PopInto moves the oldest buffer to dst, and reports whether there was one.
func (q *BufferQueue) PopInto(dst *ActiveBuffer) bool {
	if q.count == 0 {
		return false
	}
	q.count--
	first := q.runs.At(0)
	dst.postedBuffer = first.postedBuffer
	first.ID++
	first.count--
	if first.count == 0 {
		q.runs.Discard()
	}
	dst.Filled = 0
	dst.InUse = true
	for left := dst.Size; left > 0; {
		piece := TakePiece(&q.pieces, left)
		dst.pieces.Push(piece)
		left -= len(piece)
	}
	return true
}

// Shrink frees the queue's own memory, as far as it holds nothing.
func (q *BufferQueue) Shrink() {
	q.runs.Shrink()
	q.pieces.Shrink()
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
