package softiwarp

import (
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ddp"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
	"github.com/rdmaconn/rdmaconn/internal/wire/rdmap"
)

// beginSegment checks the header in rx.hdr and finds the payload's place.
// payload is as much as has arrived, which of a small frame is all.
func (q *qp) beginSegment(payload []byte) *terminateError {
	r := &q.rx
	h := &r.hdr
	var version uint8
	version, r.op = rdmap.ParseControl(h.ULP)
	switch {
	case h.Version != ddp.Version && h.Tagged:
		return violation(rdmap.TaggedBadVersion, "DDP version %d", h.Version)
	case h.Version != ddp.Version:
		return violation(rdmap.UntaggedBadVersion, "DDP version %d", h.Version)
	case version != rdmap.Version:
		return violation(rdmap.BadVersion, "RDMAP version %d", version)
	case r.op > rdmap.OpTerminate || r.op.Tagged() != h.Tagged:
		return violation(rdmap.BadOpcode, "opcode %d with the tagged flag %t", r.op, h.Tagged)
	case !h.Tagged && h.Queue != r.op.Queue():
		return violation(rdmap.BadQueue, "opcode %d on queue %d", r.op, h.Queue)
	}
	switch r.op {
	case rdmap.OpWrite:
		return q.beginWrite(len(payload) == r.left)
	case rdmap.OpReadResponse:
		return q.beginResponse()
	case rdmap.OpReadRequest:
		return q.takeReadRequest(payload)
	case rdmap.OpTerminate:
		cause, ok := rdmap.ParseTerminate(payload)
		if !ok {
			return violation(rdmap.BadLength, "a Terminate of %d bytes", r.left)
		}
		return &terminateError{cause: cause, remote: true}
	}
	return q.beginSend()
}

func (q *qp) beginSend() *terminateError {
	r := &q.rx
	h, l := &r.hdr, &r.recv
	if h.MSN != r.sendMSN+1 {
		return violation(rdmap.BadSequence, "Send number %d in place of %d", h.MSN, r.sendMSN+1)
	}
	if r.sendRTR && !r.heard && r.left == 0 && h.Last {
		return nil
	}
	if !l.open && !q.openBuffer(&q.recvs, l) {
		return violation(rdmap.NoBuffer, "a Send while no receive was posted")
	}
	if h.Offset != uint64(l.filled) {
		return violation(rdmap.BadOffset, "a Send's bytes from %d in place of %d", h.Offset, l.filled)
	}
	if r.left > min(l.size, maxMessage)-l.filled {
		return violation(rdmap.TooLong, "a Send of at least %d bytes for a receive of %d", l.filled+r.left, l.size)
	}
	return nil
}

func (q *qp) openBuffer(from *bufferQueue, l *landing) bool {
	q.mu.Lock()
	ok := from.open(l)
	q.mu.Unlock()
	return ok
}

func (q *qp) beginResponse() *terminateError {
	r := &q.rx
	h, l := &r.hdr, &r.sink
	if !l.open {
		q.tx.mu.Lock()
		asked := q.tx.reads > r.answered
		q.tx.mu.Unlock()
		if !asked || !q.openBuffer(&q.sinks, l) {
			return violation(rdmap.BadOpcode, "a Read Response that nobody asked for")
		}
	}
	switch room := l.size - l.filled; {
	case r.left > 0 && h.STag != sinkSTag:
		return violation(rdmap.TaggedInvalidSTag, "a Read Response with key %#x", h.STag)
	case r.left > 0 && h.Offset != uint64(l.filled), r.left > room, h.Last && r.left < room:
		return violation(rdmap.TaggedOutOfBounds, "%d bytes at offset %d in answer to a Read of %d that had got %d",
			r.left, h.Offset, l.size, l.filled)
	}
	return nil
}

func (q *qp) takeReadRequest(payload []byte) *terminateError {
	r := &q.rx
	req, ok := rdmap.ParseReadRequest(payload)
	switch h := &r.hdr; {
	case !ok || !h.Last:
		return violation(rdmap.BadLength, "a Read Request in a frame of %d bytes", mpa.FPDULen(r.ulpduLen))
	case h.MSN != r.readMSN+1:
		return violation(rdmap.BadSequence, "Read Request number %d in place of %d", h.MSN, r.readMSN+1)
	case h.Offset != 0:
		return violation(rdmap.BadOffset, "a Read Request at offset %d", h.Offset)
	}
	if req.Len > 0 {
		lease, err := q.domain.Lease(req.SourceSTag, req.SourceOffset, int(req.Len), verbs.RemoteRead)
		if err != nil {
			return refusal(err, rdmap.OpReadRequest, req.SourceSTag, req.SourceOffset, int(req.Len))
		}
		lease.Release()
	}
	r.readMSN++
	r.left, r.news = 0, true
	return q.respond(req)
}

// landing returns the buffer of the segment in progress, or nil for a Write.
func (r *receiver) landing() *landing {
	switch r.op {
	case rdmap.OpWrite:
		return nil
	case rdmap.OpReadResponse:
		return &r.sink
	}
	return &r.recv
}

// place copies the next bytes of the segment in progress to where they belong.
func (q *qp) place(p []byte) *terminateError {
	if l := q.rx.landing(); l != nil {
		for len(p) > 0 {
			p = p[copy(l.fill(len(p)), p):]
		}
		return nil
	}
	return q.placeWrite(p)
}

// endSegment acts on a segment that is in place and has proved intact.
func (q *qp) endSegment() *terminateError {
	r := &q.rx
	if !r.heard {
		r.heard, r.news = true, true
		q.heard.Store(true)
	}
	if !r.hdr.Last {
		return nil
	}
	switch r.op {
	case rdmap.OpWrite, rdmap.OpReadRequest:
	case rdmap.OpReadResponse:
		r.sink.close()
		r.answered++
		r.news = true
	default:
		r.sendMSN++
		if !r.recv.open {
			break // it was the ready-to-receive message
		}
		c := verbs.Completion{ID: r.recv.id, Op: verbs.OpRecv, Len: uint32(r.recv.filled)}
		if r.op.Invalidates() {
			if q.domain.Invalidate(r.hdr.STag) != nil {
				return violation(rdmap.CannotInvalidate, "a Send that invalidates key %#x", r.hdr.STag)
			}
			c.Op, c.Imm = verbs.OpRecvInvalidate, r.hdr.STag
		}
		r.recv.close()
		q.complete(c)
	}
	return nil
}
