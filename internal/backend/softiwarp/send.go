package softiwarp

import (
	"errors"
	"fmt"
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/rdmap"
)

// pumpBatches is how many batches one turn writes before it leaves the rest to
// the flusher, so that a long message holds up neither its poster nor the lock.
const pumpBatches = 16

// A work is a request on the send queue.
type work struct {
	id, addr     uint64
	size, framed int
	// end is the sender's count of bytes at the end of its last frame.
	end uint64
	// held has what was left of Inline data when PostSend had to return.
	held *block
	key  uint32
	op   verbs.Op
	// read means that it goes out as a Read Request.
	read     bool
	signaled bool
	// borrowed means that its pieces are the caller's only until PostSend returns.
	borrowed bool
}

// A response is a Read Request of the peer's, and how much has been framed.
type response struct {
	rdmap.ReadRequest
	framed int
}

// A sender is the outbound half of a queue pair.
type sender struct {
	mu sync.Mutex

	works     ring[work]
	next      int          // works before this one are wholly framed
	pieces    ring[[]byte] // the payload that has yet to be framed
	responses ring[response]
	// responding means that a response has the turn. Messages never interleave.
	responding bool
	probeDue   bool // an empty Write goes out between messages
	used       bool // there has been more to send than the handshake and probes
	gated      bool // the peer may not be ready to receive

	sendMSN, readMSN uint32 // the last ones used
	// reads counts the Read Requests in flight, and answered those whose
	// response has arrived and whose work has not been retired.
	reads, answered int
	// proof, if not nil, goes out in place of an empty Read, which siw may refuse.
	proof *verbs.SendWR

	// written counts the bytes given to the socket, and acked those of them
	// that TCP is known to have delivered.
	written, acked uint64
	// unsent is the part of a batch that the socket would not take, and
	// farewell a Terminate that waits behind it.
	unsent   *block
	farewell []byte
	flushing bool   // the flusher is running, and only it may write
	flusher  func() // qp.flush, bound once so that starting it allocates nothing

	// broken is the socket's error. After a reset there may be input left that
	// says why, so then it is the receiver that fails the queue pair.
	broken error
	// stopped means that nothing more is framed, and closed that the socket
	// must not be touched.
	stopped, closed bool
	cause           error // why it stopped, which Close does not overwrite
}

// PostSend implements verbs.QP.
func (q *qp) PostSend(wrs []verbs.SendWR) error {
	t := &q.tx
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.stopped:
		return q.failure()
	case !q.isOpen.Load():
		return errNotOpen
	case t.broken != nil:
		return socketError(t.broken)
	}
	for i := range wrs {
		if err := q.enqueue(&wrs[i]); err != nil {
			q.stop(err)
			return err
		}
	}
	t.used = true
	q.pump()
	if t.next < t.works.n {
		t.holdInline(len(wrs))
	}
	return nil
}

func (q *qp) enqueue(wr *verbs.SendWR) error {
	t := &q.tx
	w := work{id: wr.ID, op: wr.Op, addr: wr.RemoteAddr, key: wr.RemoteKey, signaled: wr.Flags&verbs.Signaled != 0}
	if len(wr.Segments) > maxSegments {
		return fmt.Errorf("a request has %d segments, over the limit of %d", len(wr.Segments), maxSegments)
	}
	switch wr.Op {
	case verbs.OpSend, verbs.OpWrite:
		w.size, w.borrowed = pushPieces(&t.pieces, wr.Segments), wr.Flags&verbs.Inline != 0
	case verbs.OpRead:
		if q.info.InitiatorDepth == 0 {
			return errors.New("cannot post an RDMA Read: the connection's initiator depth is 0")
		}
		q.prepareRead(&w, wr.Segments)
	case verbs.OpFlush:
		if q.flushesByRead() {
			q.prepareRead(&w, nil)
		}
	default:
		return fmt.Errorf("%w: iWARP has no operation %d, nor immediate data", errors.ErrUnsupported, wr.Op)
	}
	if w.size == 0 {
		w.key, w.addr = emptySTag, 0
	}
	t.works.push(w)
	return verbs.CheckSize("message", w.size, maxMessage)
}

// ProveWith implements verbs.Prover.
func (q *qp) ProveWith(sink verbs.Segment, addr uint64, key uint32) {
	q.tx.mu.Lock()
	defer q.tx.mu.Unlock()
	if q.terms.maybeSIW {
		q.tx.proof = &verbs.SendWR{Segments: []verbs.Segment{sink}, RemoteAddr: addr, RemoteKey: key}
	}
}

// Proves implements verbs.Prover.
func (q *qp) Proves() bool {
	q.tx.mu.Lock()
	defer q.tx.mu.Unlock()
	return canCountUnacknowledged || q.flushesByRead()
}

// flushesByRead reports whether a Read is sure to be served. Otherwise a flush
// waits for TCP's acknowledgement, which the peer may delay.
func (q *qp) flushesByRead() bool {
	t := &q.terms
	return t.ord > 0 && !t.assumed && (!t.maybeSIW || q.tx.proof != nil)
}

// prepareRead makes w a Read into sink.
func (q *qp) prepareRead(w *work, sink []verbs.Segment) {
	if p := q.tx.proof; p != nil && verbs.Len(sink) == 0 {
		sink, w.addr, w.key = p.Segments, p.RemoteAddr, p.RemoteKey
	}
	w.size, w.read = verbs.Len(sink), true
	q.expectResponse(sink)
}

func (q *qp) expectResponse(segs []verbs.Segment) {
	q.mu.Lock()
	q.sinks.push(0, segs)
	q.mu.Unlock()
}

// holdInline copies the Inline data that the last n works have yet to frame.
func (t *sender) holdInline(n int) {
	piece := t.pieces.n
	for i := t.works.n - 1; i >= max(t.next, t.works.n-n); i-- {
		w := t.works.at(i)
		left := w.size - w.framed
		if w.read || left == 0 {
			continue
		}
		if w.borrowed {
			w.held = borrow(left)
		}
		for left > 0 {
			piece--
			p := t.pieces.at(piece)
			left -= len(*p)
			if w.borrowed {
				copy(w.held.b[left:], *p)
				*p = w.held.b[left : left+len(*p)]
			}
		}
	}
}

// pump writes what it can without waiting, and starts the flusher for the rest.
// The caller holds tx.mu.
func (q *qp) pump() {
	if t := &q.tx; !t.flushing && q.writeBatches() {
		t.flushing = true
		go t.flusher()
	}
	q.retire()
	q.noticeBreak()
}

// writeBatches reports whether it left something that is ready to be written.
func (q *qp) writeBatches() (more bool) {
	t := &q.tx
	if t.stopped || t.gated || t.broken != nil {
		return false
	}
	b := batches.Get().(*batch)
	b.useCRC, b.layout = q.terms.useCRC, q.layout
	var fault *terminateError
	more = true
	for i := 0; more && i < pumpBatches && t.unsent == nil; i++ {
		more, fault = q.fill(b)
		if b.size > 0 {
			n, err := q.sock.writeNow(b.gather())
			if q.wrote(n, err); err != nil {
				more = false
			} else if n < b.size {
				t.unsent = b.tail(n)
			}
		}
		b.reset()
	}
	batches.Put(b)
	if fault != nil {
		q.stop(fault)
		return false
	}
	return more || t.unsent != nil
}

// wrote records the outcome of a write.
func (q *qp) wrote(n int, err error) {
	t := &q.tx
	t.written += uint64(n)
	if err != nil && t.broken == nil {
		t.broken = err
	}
	if q.watch.asleep {
		q.rouse()
	}
}

// flush is the flusher: it waits for the socket, for as long as that is behind.
func (q *qp) flush() {
	t := &q.tx
	t.mu.Lock()
	defer t.mu.Unlock()
	write := func(b []byte) {
		t.mu.Unlock()
		n, err := q.sock.writeAll(b)
		t.mu.Lock()
		q.wrote(n, err)
	}
	for more := true; more || t.unsent != nil || t.farewell != nil; {
		switch {
		case t.unsent != nil:
			write(t.unsent.b)
			t.unsent.release()
			t.unsent = nil
		case t.farewell != nil:
			write(t.farewell)
			t.farewell = nil
		default:
			t.mu.Unlock() // let others in between turns
			t.mu.Lock()
		}
		more = q.writeBatches()
		q.retire()
	}
	t.flushing = false
	if t.stopped && !t.closed {
		q.sendFIN()
	}
	q.noticeBreak()
}

func (q *qp) noticeBreak() {
	if t := &q.tx; t.broken != nil && !t.stopped && !isReset(t.broken) {
		q.stop(socketError(t.broken))
	}
}

// retire completes the works that are done. The caller holds tx.mu.
func (q *qp) retire() {
	t := &q.tx
	completed := false
	for ; t.next > 0 && q.finished(t.works.at(0)); t.next-- {
		w := t.works.pop()
		if w.read {
			t.answered--
		}
		if w.held != nil {
			w.held.release()
		}
		if w.signaled {
			q.complete(verbs.Completion{ID: w.id, Op: w.op})
			completed = true
		}
	}
	if completed {
		q.wakeWaiter()
	}
}

func (q *qp) finished(w *work) bool {
	t := &q.tx
	switch {
	case w.read:
		return t.answered > 0
	case w.end > t.written:
		return false
	case w.op == verbs.OpFlush:
		return q.delivered(w.end)
	}
	return true
}

// respond queues the answer to a Read Request.
func (q *qp) respond(r rdmap.ReadRequest) *terminateError {
	t := &q.tx
	t.mu.Lock()
	defer t.mu.Unlock()
	depth := q.info.ResponderDepth
	if r.Len == 0 {
		depth = max(depth, 1) // as a ready-to-receive message, or a probe
	}
	if t.responses.n >= depth {
		return violation(rdmap.StreamFailure, "more RDMA Reads at once than the agreed %d", q.info.ResponderDepth)
	}
	t.used = true
	t.responses.push(response{ReadRequest: r})
	return nil
}

// resume tells the sender that so many Reads have been answered, and that the
// peer is ready to receive.
func (q *qp) resume(answered int) {
	t := &q.tx
	t.mu.Lock()
	t.gated = false
	t.reads -= answered
	t.answered += answered
	q.pump()
	t.mu.Unlock()
}
