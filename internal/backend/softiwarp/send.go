package softiwarp

import (
	"errors"
	"fmt"
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
	"github.com/rdmaconn/rdmaconn/internal/base/ring"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/notice"
	"github.com/rdmaconn/rdmaconn/internal/wire/rdmap"
)

// A workRequest is an entry of the send queue.
type workRequest struct {
	id   uint64
	addr uint64 // the remote address of a Write or Read
	// size is the length of the message, and framed how much of it is in FPDUs.
	size, framed int
	// end is the value that sender.written has once the last FPDU is written.
	end uint64
	// inlineCopy has the Inline data that was not yet framed when PostSend returned.
	inlineCopy *bufpool.Buffer
	key        uint32
	op         verbs.Op
	// isRead means that it goes out as a Read Request, as a flush may too.
	isRead   bool
	signaled bool
	// inline means that the caller may reuse the payload once PostSend returns.
	inline bool
}

// A readResponse is the answer to a Read Request from the peer.
type readResponse struct {
	rdmap.ReadRequest
	framed int // how much of the answer is in FPDUs
}

// A sendState says what a sender may do with the socket.
type sendState uint8

const (
	// sendActive frames and writes whatever is queued.
	sendActive sendState = iota
	// sendHeld only queues, because the peer may not be ready to receive.
	sendHeld
	// sendStopped frames nothing more, but still writes what it has framed.
	sendStopped
	// sendClosed must not touch the socket.
	sendClosed
)

// A sender is the outbound half of a queue pair.
type sender struct {
	mu sync.Mutex

	state sendState
	cause error // why the sender stopped, which Close does not overwrite

	requests ring.Queue[workRequest]
	// nextToFrame is the index of the first request that is not wholly framed.
	nextToFrame int
	pieces      ring.Queue[[]byte] // the payload that has yet to be framed
	responses   ring.Queue[readResponse]
	// responseTurn means that the next FPDU belongs to a response. Responses and
	// requests take turns by whole messages, and never interleave.
	responseTurn bool
	// probeDue means that a probe goes out when nothing else is ready to.
	probeDue bool
	// notices go out first, even between the segments of a message.
	notices []notice.Notice
	// hadTraffic means that there has been more to send than the handshake, probes and notices.
	hadTraffic bool

	sendMSN, readMSN uint32 // the sequence numbers that were used last
	readsInFlight    int
	// readsAnswered counts the Reads whose response has arrived, but whose request
	// is still in the queue.
	readsAnswered int
	// proofRead, if not nil, is sent in place of an empty Read, which siw may refuse.
	proofRead *verbs.SendWR

	// written counts the bytes given to the socket. TCP is known to have delivered
	// the first acked of them.
	written, acked uint64
	// postedEnd is the value that written has once all that is framed of the posted
	// requests is written. Only probes, notices and Read Responses follow it.
	postedEnd uint64
	ackClock  verbs.AckClock
	// unsent is the part of a batch that the socket would not take.
	unsent *bufpool.Buffer
	// terminate is the FPDU of a Terminate that waits behind unsent.
	terminate []byte
	// writerRunning means that the background writer is running. Only it may write.
	writerRunning bool
	// writer is qp.writeInBackground, bound once so that starting it allocates nothing.
	writer func()
	// writeErr is the socket's first error. After a reset there may be input left
	// that says why, so in that case it is the receiver that fails the queue pair.
	writeErr error
}

// stopped reports whether the connection has ended.
func (t *sender) stopped() bool { return t.state >= sendStopped }

// PostSend implements verbs.QP.
func (q *qp) PostSend(wrs []verbs.SendWR) error {
	t := &q.tx
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.stopped():
		return q.failure()
	case !q.isOpen.Load():
		return errNotOpen
	case t.writeErr != nil:
		return socketError(t.writeErr)
	}
	for i := range wrs {
		if err := q.enqueue(&wrs[i]); err != nil {
			q.stop(err)
			return err
		}
	}
	t.hadTraffic = true
	q.transmit()
	if t.nextToFrame < t.requests.Len() {
		t.copyInline(len(wrs))
	}
	return nil
}

// enqueue adds wr to the send queue. The caller holds tx.mu.
func (q *qp) enqueue(wr *verbs.SendWR) error {
	t := &q.tx
	w := workRequest{
		id:       wr.ID,
		op:       wr.Op,
		addr:     wr.RemoteAddr,
		key:      wr.RemoteKey,
		signaled: wr.Flags&verbs.Signaled != 0,
	}
	if len(wr.Segments) > maxSegments {
		return fmt.Errorf("a request has %d segments, over the limit of %d", len(wr.Segments), maxSegments)
	}
	switch wr.Op {
	case verbs.OpSend, verbs.OpWrite:
		w.size = softmem.PushPieces(&t.pieces, wr.Segments)
		w.inline = wr.Flags&verbs.Inline != 0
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
	t.requests.Push(w)
	return verbs.CheckSize("message", w.size, maxMessage)
}

// prepareRead makes w a Read into sink. The caller holds tx.mu.
func (q *qp) prepareRead(w *workRequest, sink []verbs.Segment) {
	if proof := q.tx.proofRead; proof != nil && verbs.Len(sink) == 0 {
		sink = proof.Segments
		w.key, w.addr = proof.RemoteKey, proof.RemoteAddr
	}
	w.size = verbs.Len(sink)
	w.isRead = true
	q.postSink(sink)
}

// postSink queues the buffer for the response to a Read.
func (q *qp) postSink(segs []verbs.Segment) {
	q.mu.Lock()
	q.sinks.Push(0, segs)
	q.mu.Unlock()
}

// copyInline copies the Inline data that the last n requests have yet to frame,
// so that PostSend can return. It walks the requests and their pieces backwards.
func (t *sender) copyInline(n int) {
	pieceIndex := t.pieces.Len()
	first := max(t.nextToFrame, t.requests.Len()-n)
	for i := t.requests.Len() - 1; i >= first; i-- {
		w := t.requests.At(i)
		left := w.size - w.framed
		if w.isRead || left == 0 {
			continue
		}
		if w.inline {
			w.inlineCopy = bufpool.Get(left)
		}
		for left > 0 {
			pieceIndex--
			piece := t.pieces.At(pieceIndex)
			left -= len(*piece)
			if w.inline {
				dst := w.inlineCopy.Bytes[left : left+len(*piece)]
				copy(dst, *piece)
				*piece = dst
			}
		}
	}
}

// completeFinished removes the finished requests from the front of the queue, and
// completes those that are signaled. The caller holds tx.mu.
func (q *qp) completeFinished() {
	t := &q.tx
	completed := false
	for t.nextToFrame > 0 && q.isFinished(t.requests.At(0)) {
		w := t.requests.Pop()
		t.nextToFrame--
		if w.isRead {
			t.readsAnswered--
		}
		if w.inlineCopy != nil {
			w.inlineCopy.Release()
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

// isFinished reports whether w, which is the oldest request and is wholly framed,
// may complete. The caller holds tx.mu.
func (q *qp) isFinished(w *workRequest) bool {
	t := &q.tx
	switch {
	case w.isRead:
		return t.readsAnswered > 0
	case w.end > t.written:
		return false
	case w.op == verbs.OpFlush:
		return q.pollAcked(w.end)
	}
	return true
}

// queueResponse queues the answer to a Read Request. The receiver calls it.
func (q *qp) queueResponse(req rdmap.ReadRequest) *terminateError {
	t := &q.tx
	t.mu.Lock()
	defer t.mu.Unlock()
	ird := q.info.ResponderDepth
	if req.Len == 0 {
		// An empty Read may be a ready-to-receive message or a keepalive, so one is
		// served even if no Reads were negotiated.
		ird = max(ird, 1)
	}
	if t.responses.Len() >= ird {
		return violation(rdmap.StreamFailure, "more RDMA Reads at once than the agreed %d", q.info.ResponderDepth)
	}
	t.hadTraffic = true
	t.responses.Push(readResponse{ReadRequest: req})
	return nil
}

// resumeSending tells the sender that the peer is ready to receive, and how many
// more Reads it has answered. The receiver calls it.
func (q *qp) resumeSending(readsAnswered int) {
	t := &q.tx
	t.mu.Lock()
	if t.state == sendHeld {
		t.state = sendActive
	}
	t.readsInFlight -= readsAnswered
	t.readsAnswered += readsAnswered
	q.transmit()
	t.mu.Unlock()
}
