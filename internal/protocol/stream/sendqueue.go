package stream

import (
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A mark is a position in the send queue.
type mark struct{ requests, bytes int64 }

// id packs the low bits of m into a work request's ID, so that one completion
// accounts for all the unsignalled work before it.
func (m mark) id() uint64 { return uint64(uint16(m.requests))<<32 | uint64(uint32(m.bytes)) }

// advance returns the first mark from m on that has the given ID.
func (m mark) advance(id uint64) mark {
	return mark{m.requests + int64(uint16(id>>32)-uint16(m.requests)), m.bytes + int64(uint32(id)-uint32(m.bytes))}
}

func (m mark) sub(o mark) mark { return mark{m.requests - o.requests, m.bytes - o.bytes} }

// A sendQueue builds batches of work requests and tracks what is in flight.
type sendQueue struct {
	depth     int // a power of two
	maxInline int
	immediate bool
	// byteLimit bounds the data in flight.
	byteLimit int

	posted, signaled, done mark

	// cells hold words and table slots on their way out, one for each request
	// that can be in flight, since a device need not support inline data.
	cells verbs.Segment

	batch    []verbs.SendWR
	segments []verbs.Segment
}

func (q *sendQueue) freeSlots() int { return q.depth - int(q.posted.sub(q.done).requests) }
func (q *sendQueue) freeBytes() int { return q.byteLimit - int(q.posted.sub(q.done).bytes) }

// reached reports whether all work up to m is done.
func (q *sendQueue) reached(m mark) bool { return q.done.requests >= m.requests }

func (q *sendQueue) add(op verbs.Op, seg verbs.Segment, to remoteBuffer) {
	q.posted.requests++
	// A literal would be built on the stack and copied, which stalls the processor.
	q.batch = append(q.batch, verbs.SendWR{})
	wr := &q.batch[len(q.batch)-1]
	wr.Op, wr.RemoteAddr, wr.RemoteKey = op, to.addr, to.key
	if len(seg.Buf) == 0 {
		return
	}
	q.segments = append(q.segments, verbs.Segment{})
	wr.Segments = q.segments[len(q.segments)-1:]
	wr.Segments[0].Buf, wr.Segments[0].Key = seg.Buf, seg.Key
	if len(seg.Buf) <= q.maxInline {
		wr.Flags = verbs.Inline
	}
}

// cell returns n bytes for the next request to send.
func (q *sendQueue) cell(n int) verbs.Segment {
	off := int(q.posted.requests) & (len(q.cells.Buf)/slotLen - 1) * slotLen
	return verbs.Segment{Buf: q.cells.Buf[off : off+n], Key: q.cells.Key}
}

// addData writes stream data into the peer's buffer.
func (q *sendQueue) addData(seg verbs.Segment, to remoteBuffer) {
	q.posted.bytes += int64(len(seg.Buf))
	q.add(verbs.OpWrite, seg, to)
	q.batch[len(q.batch)-1].Flags |= verbs.Divisible
}

// addWord ends a message: in the immediate data of its last Write where the
// wire has that, and otherwise in a Send of its own.
func (q *sendQueue) addWord(w word) {
	if !q.immediate {
		cell := q.cell(wordLen)
		ourOrder.PutUint32(cell.Buf, uint32(w))
		q.add(verbs.OpSend, cell, remoteBuffer{})
		return
	}
	if len(q.batch) == 0 || q.batch[len(q.batch)-1].Op != verbs.OpWrite {
		q.add(verbs.OpWrite, verbs.Segment{}, remoteBuffer{})
	}
	last := &q.batch[len(q.batch)-1]
	last.Op, last.Imm = verbs.OpWriteImm, uint32(w)
}

// signal asks for a completion of the batch so far.
func (q *sendQueue) signal() {
	last := &q.batch[len(q.batch)-1]
	last.Flags |= verbs.Signaled
	last.ID, q.signaled = q.posted.id(), q.posted
}

// seal returns the batch. It asks for completions as seldom as it can while
// making sure that a full queue always has one on the way.
func (q *sendQueue) seal() []verbs.SendWR {
	if since := q.posted.sub(q.signaled); int(since.requests) >= q.depth/4 || int(since.bytes) >= q.byteLimit/4 {
		q.signal()
	}
	return q.batch
}

// reset starts a new batch, and lets go of the caller's memory.
func (q *sendQueue) reset() {
	for i := range q.segments {
		q.segments[i].Buf = nil
	}
	q.batch, q.segments = q.batch[:0], q.segments[:0]
}
