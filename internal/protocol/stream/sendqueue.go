package stream

import "github.com/rdmaconn/rdmaconn/internal/verbs"

// A queuePos is a position in the send queue: the number of requests, and of bytes
// of stream data, that come before it.
type queuePos struct{ requests, bytes int64 }

// id packs the low bits of p into a work request's ID. Most requests are
// unsignalled, which means that they produce no completion. With this ID, one
// completion accounts for all the requests before it.
func (p queuePos) id() uint64 { return uint64(uint16(p.requests))<<32 | uint64(uint32(p.bytes)) }

// advance returns the first position from p on that has the given ID.
func (p queuePos) advance(id uint64) queuePos {
	return queuePos{
		requests: p.requests + int64(uint16(id>>32)-uint16(p.requests)),
		bytes:    p.bytes + int64(uint32(id)-uint32(p.bytes)),
	}
}

func (p queuePos) sub(o queuePos) queuePos {
	return queuePos{p.requests - o.requests, p.bytes - o.bytes}
}

// A sendQueue builds batches of work requests and tracks what is in flight.
type sendQueue struct {
	depth     int
	maxInline int
	immediate bool // a Write can carry a word as immediate data
	byteLimit int  // bounds the data in flight
	// signalBytes is the most data that is posted without asking for a completion.
	signalBytes int

	posted   queuePos // the end of the last request that was added
	signaled queuePos // the end of the last request that asks for a completion
	done     queuePos // the end of the last request that has completed

	// controlBufs holds words and table entries while they are sent, because a
	// device need not support inline data. It has slotLen bytes for each request
	// that can be in flight, and its length is a power of two.
	controlBufs verbs.Segment

	batch    []verbs.SendWR
	segments []verbs.Segment // the memory behind the Segments of the batch
}

func (q *sendQueue) freeSlots() int { return q.depth - int(q.posted.sub(q.done).requests) }
func (q *sendQueue) freeBytes() int { return q.byteLimit - int(q.posted.sub(q.done).bytes) }

// slotsScarce reports whether about two thirds of the queue are in use.
func (q *sendQueue) slotsScarce() bool { return q.freeSlots() <= q.depth/3 }

// setBounceSize limits the data in flight to a bounce buffer's size. Its memory
// comes free at each completion, and on a slow link completions may be an adapter's
// only sign of progress, so a large buffer has many.
func (q *sendQueue) setBounceSize(size int) {
	q.byteLimit = size
	q.signalBytes = min(max(size/8, min(size, baseBounce)/4), 2*pieceLen)
}

// reached reports whether all requests up to pos have completed.
func (q *sendQueue) reached(pos queuePos) bool { return q.done.requests >= pos.requests }

// add appends a request to the batch, and returns it. buf lies in the region that has key. They
// are not passed as one verbs.Segment, whose copying stalls the processor.
func (q *sendQueue) add(op verbs.Op, buf []byte, key uint32, to remoteBuffer) *verbs.SendWR {
	q.posted.requests++
	// The fields are set in place, for the same reason.
	q.batch = append(q.batch, verbs.SendWR{})
	wr := &q.batch[len(q.batch)-1]
	wr.Op = op
	wr.RemoteAddr = to.addr
	wr.RemoteKey = to.key
	if len(buf) == 0 {
		return wr
	}
	q.segments = append(q.segments, verbs.Segment{})
	wr.Segments = q.segments[len(q.segments)-1:]
	wr.Segments[0].Buf, wr.Segments[0].Key = buf, key
	if len(buf) <= q.maxInline {
		wr.Flags = verbs.Inline
	}
	return wr
}

// controlBuf returns n bytes, at most slotLen, for the next request to send from.
func (q *sendQueue) controlBuf(n int) verbs.Segment {
	index := int(q.posted.requests) & (len(q.controlBufs.Buf)/slotLen - 1)
	offset := index * slotLen
	return verbs.Segment{Buf: q.controlBufs.Buf[offset : offset+n], Key: q.controlBufs.Key}
}

// addData appends a Write of stream data into the peer's buffer.
func (q *sendQueue) addData(buf []byte, key uint32, to remoteBuffer) {
	q.posted.bytes += int64(len(buf))
	wr := q.add(verbs.OpWrite, buf, key, to)
	wr.Flags |= verbs.Divisible
}

// addWord ends a message with w. Where the wire has immediate data, w travels
// with the last Write. Otherwise it takes a Send of its own.
func (q *sendQueue) addWord(w word) {
	if !q.immediate {
		seg := q.controlBuf(wordLen)
		localByteOrder.PutUint32(seg.Buf, uint32(w))
		q.add(verbs.OpSend, seg.Buf, seg.Key, remoteBuffer{})
		return
	}
	if len(q.batch) == 0 || q.batch[len(q.batch)-1].Op != verbs.OpWrite {
		q.add(verbs.OpWrite, nil, 0, remoteBuffer{})
	}
	last := &q.batch[len(q.batch)-1]
	last.Op = verbs.OpWriteImm
	last.Imm = uint32(w)
}

// signal asks for a completion of the batch so far.
func (q *sendQueue) signal() {
	last := &q.batch[len(q.batch)-1]
	last.Flags |= verbs.Signaled
	last.ID = q.posted.id()
	q.signaled = q.posted
}

// signalIfDue asks for a completion once in each quarter of the queue, and after
// signalBytes. That is seldom, yet a full queue always has one coming.
func (q *sendQueue) signalIfDue() {
	unsignaled := q.posted.sub(q.signaled)
	if int(unsignaled.requests) >= q.depth/4 || int(unsignaled.bytes) >= q.signalBytes {
		q.signal()
	}
}

// seal returns the batch, ready to post.
func (q *sendQueue) seal() []verbs.SendWR {
	q.signalIfDue()
	return q.batch
}

// reset starts a new batch, and drops the references to the caller's memory.
func (q *sendQueue) reset() {
	for i := range q.segments {
		q.segments[i].Buf = nil
	}
	q.batch = q.batch[:0]
	q.segments = q.segments[:0]
}
