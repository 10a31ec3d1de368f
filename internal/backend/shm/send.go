package shm

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
	"github.com/rdmaconn/rdmaconn/internal/base/ring"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// trimInterval is the time between two checks for memory to give back.
const trimInterval = time.Second

var (
	errNotOpen = errors.New("the connection is not open")
	errNoReads = fmt.Errorf("%w: an RDMA Read on a connection whose read depth is 0", verbs.ErrProtocol)
)

// A sender is the sending half of a queue pair.
type sender struct {
	mu   sync.Mutex
	ring writer

	// requests are not yet wholly in the ring, and pieces has the rest of their data.
	requests ring.Queue[workRequest]
	pieces   ring.Queue[[]byte]
	// responses are the peer's Reads that have not been answered in full.
	responses ring.Queue[header]
	// written has the requests in the ring that complete, or that later ones complete after.
	written ring.Queue[outcome]
	// answers counts the responses that have arrived for Reads and flushes in written.
	answers int

	// progress grows with each record that is written, and each answer.
	progress uint64
	clock    verbs.AckClock
	trimmer  *time.Timer // nil unless it is running

	// These can be read without the lock.
	hasCompletions atomic.Bool
	// blockedAt, if not zero, means that the ring is full. It is the peer's count of released
	// blocks at which that ends.
	blockedAt atomic.Uint64
}

// A workRequest is a SendWR on its way into the ring.
type workRequest struct {
	header // of the next record
	outcome
	// copied, if not nil, holds the rest of inline data.
	copied *bufpool.Buffer
}

// An outcome says how a request completes.
type outcome struct {
	id       uint64
	op       verbs.Op
	signaled bool
	// needsAnswer means that it waits for a response.
	needsAnswer bool
}

// PostSend implements verbs.QP.
func (q *qp) PostSend(wrs []verbs.SendWR) error {
	t := &q.tx
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case q.failed.Load():
		return q.failure()
	case !q.isOpen.Load():
		return errNotOpen
	}
	before := t.ring.records
	for i := range wrs {
		wr := &wrs[i]
		err := q.enqueue(wr)
		if err == nil {
			err = q.transmit()
		}
		if err != nil {
			q.stop(err)
			return err
		}
		if t.requests.Len() > 0 && wr.Flags&verbs.Inline != 0 {
			t.copyLastRequest()
		}
	}
	if t.ring.records != before {
		q.finishSending()
	}
	if t.hasCompletions.Load() || t.blockedAt.Load() != 0 {
		q.waiter.wake()
	}
	return nil
}

// enqueue adds wr to the requests. The caller holds tx.mu, as for all the methods below.
func (q *qp) enqueue(wr *verbs.SendWR) error {
	t := &q.tx
	result := outcome{id: wr.ID, op: wr.Op, signaled: wr.Flags&verbs.Signaled != 0}
	if wr.Op == verbs.OpFlush && t.requests.Len() == 0 && t.ring.allHandled() {
		// Asking would wake both ends, after every pause in a stream's writing.
		t.written.Push(result)
		t.noteCompletions()
		return nil
	}
	r := t.requests.Extend()
	*r = workRequest{outcome: result}
	r.addr, r.key, r.imm = wr.RemoteAddr, wr.RemoteKey, wr.Imm
	switch wr.Op {
	case verbs.OpSend, verbs.OpSendImm:
		r.kind = kindSend
	case verbs.OpWrite, verbs.OpWriteImm:
		r.kind = kindWrite
	case verbs.OpRead, verbs.OpFlush:
		if wr.Op == verbs.OpRead && q.info.InitiatorDepth == 0 {
			return errNoReads
		}
		r.kind, r.left, r.needsAnswer = kindRead, verbs.Len(wr.Segments), true
		q.mu.Lock()
		q.sinks.Push(0, wr.Segments)
		q.mu.Unlock()
		return verbs.CheckSize("RDMA Read", r.left, maxMessage)
	default:
		return fmt.Errorf("operation %d cannot be posted", wr.Op)
	}
	if wr.Op == verbs.OpSendImm || wr.Op == verbs.OpWriteImm {
		r.flags = flagImmediate
	}
	r.left = softmem.PushPieces(&t.pieces, wr.Segments)
	return verbs.CheckSize("message", r.left, maxMessage)
}

// copyLastRequest moves the data that the newest request has left out of the caller's memory.
func (t *sender) copyLastRequest() {
	r := t.requests.At(t.requests.Len() - 1)
	if r.kind == kindRead || r.left == 0 {
		return
	}
	r.copied = bufpool.Get(r.left)
	for i, end := t.pieces.Len()-1, r.left; end > 0; i-- {
		piece := t.pieces.At(i)
		kept := r.copied.Bytes[end-len(*piece) : end]
		copy(kept, *piece)
		*piece = kept
		end -= len(kept)
	}
}

// transmit writes records until none is left or the ring is full. Responses go first, so that
// a long Write does not hold up the peer's flush.
func (q *qp) transmit() error {
	t := &q.tx
	for hadRoom, releasedBefore := true, t.ring.released; hadRoom; {
		switch {
		case t.responses.Len() > 0 && t.ring.released-releasedBefore >= blockCount:
			// A peer that keeps making room could hold the lock for as long as it liked.
			// It has reached this count already, so the next poll goes on.
			t.blockedAt.Store(t.ring.released)
			return nil
		case t.responses.Len() > 0:
			var err error
			if hadRoom, err = q.writeResponse(); err != nil {
				return err
			}
		case t.requests.Len() > 0:
			hadRoom = t.writeRequest()
		default:
			if t.blockedAt.Load() != 0 {
				t.blockedAt.Store(0)
			}
			return nil
		}
	}
	t.blockedAt.Store(t.ring.released + 1)
	return nil
}

// writeRequest writes one record of the oldest request, and reports whether there was room.
func (t *sender) writeRequest() bool {
	r := t.requests.At(0)
	size := r.left
	if r.kind == kindRead {
		size = 0
	}
	data, ok := t.ring.reserve(size)
	if !ok {
		return false
	}
	for rest := data; len(rest) > 0; {
		n := copy(rest, softmem.TakePiece(&t.pieces, len(rest)))
		rest = rest[n:]
	}
	t.progress++
	if !t.publish(&r.header, len(data)) && r.kind != kindRead {
		return true
	}
	if r.signaled || r.needsAnswer {
		t.written.Push(r.outcome)
		t.noteCompletions()
	}
	if r.copied != nil {
		r.copied.Release()
		r.copied = nil
	}
	t.requests.Discard()
	return true
}

// writeResponse writes one record of the oldest response, and reports whether there was room.
// The memory is leased for one record at a time, so that a peer cannot delay its revoking.
func (q *qp) writeResponse() (bool, error) {
	t := &q.tx
	r := t.responses.At(0)
	data, ok := t.ring.reserve(r.left)
	if !ok {
		return false, nil
	}
	if r.left > 0 {
		lease, err := q.domain.Lease(r.key, r.addr, r.left, verbs.RemoteRead)
		if err != nil {
			return false, accessError(err, "Read", r)
		}
		copy(data, lease.Buf)
		lease.Release()
	}
	if t.publish(r, len(data)) {
		t.responses.Discard()
	}
	return true, nil
}

// publish ends a record with size bytes of h's message, and makes h describe the next.
// It reports whether the message is complete.
func (t *sender) publish(h *header, size int) (complete bool) {
	h.size = size
	t.ring.publish(h)
	h.addr += uint64(size)
	h.left -= size
	return h.left == 0
}

// finishSending follows the writing of records. It wakes the peer if that has parked.
func (q *qp) finishSending() {
	if q.peer.asleep.Load() != 0 && q.peer.asleep.Swap(0) != 0 {
		q.sock.ring()
	}
	if t := &q.tx; t.ring.grown() && t.trimmer == nil {
		t.trimmer = time.AfterFunc(trimInterval, q.trim)
	}
}

// trim gives back the memory that the ring no longer needs. It takes tx.mu.
func (q *qp) trim() {
	t := &q.tx
	t.mu.Lock()
	defer t.mu.Unlock()
	if q.failed.Load() {
		return
	}
	block := t.ring.index
	t.ring.trim()
	t.requests.Shrink()
	t.pieces.Shrink()
	t.responses.Shrink()
	if t.ring.index != block {
		q.finishSending()
	}
	if t.ring.grown() {
		t.trimmer.Reset(trimInterval)
	} else {
		t.trimmer = nil
	}
}

// noteCompletions drops the finished requests that have no completion, and sets hasCompletions.
func (t *sender) noteCompletions() {
	for t.oldestIsFinished() && !t.written.At(0).signaled {
		t.popFinished()
	}
	if has := t.oldestIsFinished(); has != t.hasCompletions.Load() {
		t.hasCompletions.Store(has)
	}
}

func (t *sender) oldestIsFinished() bool {
	return t.written.Len() > 0 && (t.answers > 0 || !t.written.At(0).needsAnswer)
}

func (t *sender) popFinished() outcome {
	o := t.written.Pop()
	if o.needsAnswer {
		t.answers--
	}
	return o
}

// takeCompletions moves completions to cs, and returns their number. It takes t.mu.
func (t *sender) takeCompletions(cs []verbs.Completion) (n int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for ; n < len(cs) && t.hasCompletions.Load(); n++ {
		o := t.popFinished()
		cs[n] = verbs.Completion{ID: o.id, Op: o.op}
		t.noteCompletions()
	}
	return n
}
