package shm

import (
	"fmt"
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// maxRecordsPerPoll covers a full ring of long messages. Without a bound, a peer could keep
// one call of Poll going for ever.
const maxRecordsPerPoll = 4 * blockCount

// A receiver is the receiving half of a queue pair.
type receiver struct {
	mu   sync.Mutex
	ring reader
	// recv and sink are the buffers of the Send and of the response that are arriving.
	recv, sink softmem.ActiveBuffer
	// written counts the bytes of the Write that is arriving.
	written   int
	placement *verbs.Placement
	source    verbs.BufferSource // nil if receives are posted with their buffers
	// handled counts the records that have been carried out, and told is what the peer knows of that.
	handled, told uint64
	// caughtUp means that the next record has only just arrived.
	caughtUp bool
	// hungUp means that the peer's end of the socket has closed.
	hungUp bool
}

func violation(format string, args ...any) error {
	return fmt.Errorf("%w: the peer sent %s", verbs.ErrProtocol, fmt.Sprintf(format, args...))
}

func accessError(err error, op string, h *header) error {
	return fmt.Errorf("%w, in the peer's RDMA %s of %d bytes at %#x with key %#x", err, op, h.left, h.addr, h.key)
}

// receive carries out the peer's records, until there are no more or cs is full. It returns
// the number of completions. The caller holds rx.mu, as for all the methods below.
func (q *qp) receive(cs []verbs.Completion) (n int, err error) {
	r := &q.rx
	// The end is noted first, since the records before it may arrive at any moment.
	code, hungUp := endCode(q.peer.ended.Load()), r.hungUp
	if r.caughtUp {
		// Looking for a second message would cost a cache miss, which can wait until this one is answered.
		r.caughtUp, cs = false, cs[:min(len(cs), 1)]
	}
	var h header
	for i := 0; i < maxRecordsPerPoll && n < len(cs) && err == nil; i++ {
		if !r.ring.peek(&h) {
			return n, peerEnded(code, hungUp)
		}
		if h.kind == kindJump {
			err = q.jump(&h)
			continue
		}
		if n > 0 && r.outrunsReader(&h) {
			break
		}
		var completed bool
		completed, err = q.handle(&h, &cs[n])
		if completed {
			n++
		}
		if err == nil {
			r.handled++
		}
	}
	return n, err
}

// tellHandled lets the peer's next flush complete without asking.
func (q *qp) tellHandled() {
	if r := &q.rx; r.told != r.handled {
		r.told = r.handled
		orderForRaceDetector()
		q.own.handled.Store(r.handled)
	}
}

// outrunsReader reports whether a Write would overflow the buffer of a reader that has some
// data already. It then stays in the ring, from where the next read takes it in one copy.
func (r *receiver) outrunsReader(h *header) bool {
	p := r.placement
	return p != nil && p.End > 0 && h.kind == kindWrite && p.End+h.left > len(p.Buf)
}

// jump moves to the next block, and wakes a peer that waits for the room.
func (q *qp) jump(h *header) error {
	if err := q.rx.ring.jump(h); err != nil {
		return err
	}
	at := q.peer.wakeAtReleased.Load()
	if at != 0 && q.rx.ring.released >= at && q.peer.wakeAtReleased.CompareAndSwap(at, 0) {
		q.sock.ring()
	}
	return nil
}

// handle carries out one record. If that completes a receive, it fills in c.
func (q *qp) handle(h *header, c *verbs.Completion) (completed bool, err error) {
	r := &q.rx
	data, err := r.ring.take(h)
	switch {
	case err != nil:
		return false, err
	case h.size > h.left:
		return false, violation("%d bytes of a message that has %d left", h.size, h.left)
	}
	switch h.kind {
	case kindSend:
		return q.handleSend(h, data, c)
	case kindWrite:
		return q.handleWrite(h, data, c)
	case kindRead:
		return false, q.handleRead(h)
	case kindResponse:
		return false, q.handleResponse(h, data)
	}
	return false, violation("a record of the unknown kind %d", h.kind)
}

// takeBuffer makes sure that dst is in use, and reports false if from had no buffer for it.
func (q *qp) takeBuffer(from *softmem.BufferQueue, dst *softmem.ActiveBuffer) bool {
	if dst.InUse {
		return true
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	return from.PopInto(dst)
}

func (q *qp) handleSend(h *header, data []byte, c *verbs.Completion) (completed bool, err error) {
	buf := &q.rx.recv
	switch {
	case !buf.InUse && !q.takeReceive(h.left):
		return false, violation("a Send while no receive was posted")
	case h.left > min(buf.Size, maxMessage)-buf.Filled:
		return false, violation("a Send of %d bytes for a receive of %d", buf.Filled+h.left, buf.Size)
	}
	buf.Fill(data)
	if h.size < h.left {
		return false, nil
	}
	*c = verbs.Completion{ID: buf.ID, Op: verbs.OpRecv, Len: uint32(buf.Filled)}
	if h.flags&flagImmediate != 0 {
		c.Op, c.Imm = verbs.OpRecvImm, h.imm
	}
	buf.Finish()
	return true, nil
}

func (q *qp) handleWrite(h *header, data []byte, c *verbs.Completion) (completed bool, err error) {
	r := &q.rx
	if h.left > 0 {
		// The rest of the Write is checked too, so that one which is out of bounds changes nothing.
		lease, err := q.domain.Lease(h.key, h.addr, h.left, verbs.RemoteWrite)
		if err != nil {
			return false, accessError(err, "Write", h)
		}
		r.placement.Store(h.key, h.addr, lease.Buf, data)
		lease.Release()
	}
	r.written += h.size
	if h.size < h.left {
		return false, nil
	}
	length := uint32(r.written)
	r.written = 0
	if h.flags&flagImmediate == 0 {
		return false, nil
	}
	if !q.takeBuffer(&q.recvs, &r.recv) {
		return false, violation("immediate data while no receive was posted")
	}
	*c = verbs.Completion{ID: r.recv.ID, Op: verbs.OpRecvWriteImm, Len: length, Imm: h.imm}
	r.recv.Finish()
	return true, nil
}

// handleRead answers a Read, as far as the ring has room. The read depth does not limit Reads
// in flight, because one costs only its place in the queue.
func (q *qp) handleRead(h *header) error {
	t := &q.tx
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case q.failed.Load():
		return nil
	case h.left > 0 && q.info.ResponderDepth == 0:
		return violation("an RDMA Read on a connection whose read depth is 0")
	case t.responses.Len() >= maxQueueDepth:
		return violation("more than %d RDMA Reads at once", maxQueueDepth)
	}
	t.responses.Push(header{kind: kindResponse, addr: h.addr, key: h.key, left: h.left})
	err := q.transmit()
	q.finishSending()
	return err
}

func (q *qp) handleResponse(h *header, data []byte) error {
	buf := &q.rx.sink
	switch {
	case !q.takeBuffer(&q.sinks, buf):
		return violation("a response that no Read had asked for")
	case h.left != buf.Size-buf.Filled:
		return violation("a response of %d bytes to a Read of %d", buf.Filled+h.left, buf.Size)
	}
	buf.Fill(data)
	t := &q.tx
	t.mu.Lock()
	defer t.mu.Unlock()
	t.progress++
	if h.size == h.left {
		buf.Finish()
		t.answers++
		t.noteCompletions()
	}
	return nil
}
