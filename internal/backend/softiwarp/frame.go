package softiwarp

import (
	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ddp"
	"github.com/rdmaconn/rdmaconn/internal/wire/rdmap"
)

const (
	// emptySTag is the key of messages that have no payload. Chelsio's adapters
	// refuse key 0 even in those.
	emptySTag = 1
	// sinkSTag names the sink of the oldest Read. It is in no protection domain,
	// so only that Read's response can reach the sink.
	sinkSTag = 1
)

// fillBatch frames what is ready to be sent, and reports whether it stopped only
// because b is full. Read Responses and the send queue take turns, message by
// message. The caller holds tx.mu.
func (q *qp) fillBatch(b *batch) (full bool, fault *terminateError) {
	t := &q.tx
	for {
		w := q.nextRequest()
		// An initiator's first FPDU is its ready-to-receive message.
		mayGoFirst := !q.negotiated.initiator || t.written > 0 || b.size > 0
		switch {
		case len(t.notices) > 0 && mayGoFirst:
			if !q.frameNotices(b) {
				return true, nil
			}
		case t.responses.Len() > 0 && (t.responseTurn || w == nil):
			t.responseTurn = true
			done, fault := q.frameResponse(b, t.responses.At(0))
			if !done {
				return fault == nil, fault
			}
			t.responses.Pop()
			t.responseTurn = false
		case w != nil:
			done := q.frameRequest(b, w)
			t.postedEnd = t.written + uint64(b.size)
			if !done {
				return true, nil
			}
			w.end = t.postedEnd
			t.nextToFrame++
			t.responseTurn = t.responses.Len() > 0
		default:
			if t.probeDue {
				framed := q.frameRequest(b, &workRequest{op: verbs.OpWrite, key: emptySTag})
				t.probeDue = !framed
			}
			return t.probeDue, nil
		}
	}
}

// nextRequest returns the request to frame next. It returns nil if there is none,
// or if that is a Read and the ORD allows no more in flight.
func (q *qp) nextRequest() *workRequest {
	t := &q.tx
	if t.nextToFrame >= t.requests.Len() {
		return nil
	}
	w := t.requests.At(t.nextToFrame)
	if w.isRead && t.readsInFlight >= max(q.info.InitiatorDepth, 1) {
		return nil
	}
	return w
}

// nextPayload returns the payload size of the next FPDU of a message that has left
// bytes to go, and reports whether that FPDU may be added to b.
func (q *qp) nextPayload(b *batch, headerLen, left int) (n int, ok bool) {
	if q.layout.needsMeasuring(b.size, left) {
		q.layout.adapt(q.sock.segmenting(), q.sock.hasRecords())
	}
	n, ok = q.layout.nextPayload(b.size, headerLen, left)
	return n, ok && b.fits(n)
}

// frameRequest frames as much of w as fits in b, and reports whether that was all.
func (q *qp) frameRequest(b *batch, w *workRequest) bool {
	t := &q.tx
	var h ddp.Header
	switch {
	case w.isRead:
		return q.frameReadRequest(b, w)
	case w.op == verbs.OpFlush:
		return true // it sends nothing, and waits for TCP's ack
	case w.op == verbs.OpWrite:
		h = rdmap.OpWrite.Header()
		h.STag, h.Offset = w.key, w.addr
	default:
		h = rdmap.OpSend.Header()
		h.MSN = t.sendMSN + 1
	}
	h.Offset += uint64(w.framed)
	for {
		n, ok := q.nextPayload(b, h.Len(), w.size-w.framed)
		if !ok {
			return false
		}
		w.framed += n
		h.Last = w.framed == w.size
		b.beginFPDU(&h, n)
		h.Offset += uint64(n)
		for n > 0 {
			p := softmem.TakePiece(&t.pieces, n)
			b.add(p)
			n -= len(p)
		}
		b.endFPDU()
		if h.Last {
			if !h.Tagged {
				t.sendMSN++
			}
			return true
		}
	}
}

// frameReadRequest frames w as a Read Request, and reports whether it fitted in b.
func (q *qp) frameReadRequest(b *batch, w *workRequest) bool {
	t := &q.tx
	if n, ok := q.nextPayload(b, ddp.UntaggedLen, rdmap.ReadRequestLen); !ok || n < rdmap.ReadRequestLen {
		return false
	}
	t.readsInFlight++
	t.readMSN++
	h := rdmap.OpReadRequest.Header()
	h.MSN = t.readMSN
	req := rdmap.ReadRequest{SinkSTag: sinkSTag, Len: uint32(w.size), SourceSTag: w.key, SourceOffset: w.addr}
	b.beginFPDU(&h, rdmap.ReadRequestLen)
	b.copied = req.Append(b.copied)
	b.endFPDU()
	return true
}

// frameResponse frames as much of r as fits in b, and reports whether that was all.
// Each batch takes a new lease on the region, so no byte is read after a revoke.
func (q *qp) frameResponse(b *batch, r *readResponse) (done bool, fault *terminateError) {
	left := int(r.Len) - r.framed
	if _, ok := q.nextPayload(b, ddp.TaggedLen, left); !ok || b.hasLease {
		return false, nil
	}
	var source []byte
	if left > 0 {
		lease, err := q.domain.Lease(r.SourceSTag, r.SourceOffset+uint64(r.framed), left, verbs.RemoteRead)
		if err != nil {
			return false, accessError(err, rdmap.OpReadRequest, r.SourceSTag, r.SourceOffset, int(r.Len))
		}
		source = lease.Buf
		// The region's owner may change it at any time, and a CRC has to match the
		// bytes that are sent. With CRCs, the batch therefore sends a copy.
		if q.negotiated.useCRC || left < 8*copyBelow {
			defer lease.Release()
		} else {
			b.lease, b.hasLease = lease, true
		}
	}
	h := rdmap.OpReadResponse.Header()
	h.STag = r.SinkSTag
	for {
		n, ok := q.nextPayload(b, ddp.TaggedLen, len(source))
		if !ok {
			return false, nil
		}
		h.Offset = r.SinkOffset + uint64(r.framed)
		h.Last = n == len(source)
		b.beginFPDU(&h, n)
		if b.hasLease {
			b.add(source[:n])
		} else {
			b.addCopy(source[:n])
		}
		b.endFPDU()
		source = source[n:]
		r.framed += n
		if h.Last {
			return true, nil
		}
	}
}
