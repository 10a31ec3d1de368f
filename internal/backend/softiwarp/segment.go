package softiwarp

import (
	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ddp"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
	"github.com/rdmaconn/rdmaconn/internal/wire/notice"
	"github.com/rdmaconn/rdmaconn/internal/wire/rdmap"
)

// The functions in this file apply the rules of DDP and RDMAP to an inbound
// segment. Their caller holds rx.mu.

// beginSegment checks the header in rx.fpdu and finds the payload's buffer. payload
// is as much as has arrived, which for a small FPDU is all of it.
func (q *qp) beginSegment(payload []byte) *terminateError {
	f := &q.rx.fpdu
	h := &f.hdr
	version, op := rdmap.ParseControl(h.ULP)
	f.op = op
	switch {
	case h.Version != ddp.Version && h.Tagged:
		return violation(rdmap.TaggedBadVersion, "DDP version %d", h.Version)
	case h.Version != ddp.Version:
		return violation(rdmap.UntaggedBadVersion, "DDP version %d", h.Version)
	case version != rdmap.Version:
		return violation(rdmap.BadVersion, "RDMAP version %d", version)
	case op > rdmap.OpTerminate || op.Tagged() != h.Tagged:
		return violation(rdmap.BadOpcode, "opcode %d with the tagged flag %t", op, h.Tagged)
	case !h.Tagged && h.Queue != op.Queue():
		return violation(rdmap.BadQueue, "opcode %d on queue %d", op, h.Queue)
	}
	switch op {
	case rdmap.OpWrite:
		return q.beginWrite(len(payload) == f.left)
	case rdmap.OpReadResponse:
		return q.beginReadResponse()
	case rdmap.OpReadRequest:
		return q.handleReadRequest(payload)
	case rdmap.OpTerminate:
		cause, ok := rdmap.ParseTerminate(payload)
		if !ok {
			return violation(rdmap.BadLength, "a Terminate of %d bytes", f.left)
		}
		return &terminateError{cause: cause, remote: true}
	}
	return q.beginSend()
}

// beginSend checks a segment of a Send. The first one takes a posted receive.
func (q *qp) beginSend() *terminateError {
	r := &q.rx
	h := &r.fpdu.hdr
	size := r.fpdu.left
	buf := &r.recv
	if h.MSN != r.sendMSN+1 {
		return violation(rdmap.BadSequence, "Send number %d in place of %d", h.MSN, r.sendMSN+1)
	}
	if r.first == firstIsSendRTR && size == 0 && h.Last {
		return nil
	}
	if !buf.InUse && !q.takeReceive() {
		return violation(rdmap.NoBuffer, "a Send while no receive was posted")
	}
	if h.Offset != uint64(buf.Filled) {
		return violation(rdmap.BadOffset, "a Send's bytes from %d in place of %d", h.Offset, buf.Filled)
	}
	if size > min(buf.Size, maxMessage)-buf.Filled {
		return violation(rdmap.TooLong, "a Send of at least %d bytes for a receive of %d", buf.Filled+size, buf.Size)
	}
	return nil
}

// takeBuffer moves the oldest buffer in from to dst, and reports whether there was one.
func (q *qp) takeBuffer(from *softmem.BufferQueue, dst *softmem.ActiveBuffer) bool {
	q.mu.Lock()
	ok := from.PopInto(dst)
	q.mu.Unlock()
	return ok
}

// beginReadResponse checks a segment of a Read Response. The first one takes the
// sink of the oldest Read.
func (q *qp) beginReadResponse() *terminateError {
	r := &q.rx
	h := &r.fpdu.hdr
	size := r.fpdu.left
	buf := &r.sink
	if !buf.InUse {
		q.tx.mu.Lock()
		requested := q.tx.readsInFlight > r.forSender.readsAnswered
		q.tx.mu.Unlock()
		if !requested || !q.takeBuffer(&q.sinks, buf) {
			return violation(rdmap.BadOpcode, "a Read Response that nobody asked for")
		}
	}
	if size > 0 && h.STag != sinkSTag {
		return violation(rdmap.TaggedInvalidSTag, "a Read Response with key %#x", h.STag)
	}
	room := buf.Size - buf.Filled
	wrongOffset := size > 0 && h.Offset != uint64(buf.Filled)
	endsEarly := h.Last && size < room
	if wrongOffset || size > room || endsEarly {
		return violation(rdmap.TaggedOutOfBounds, "%d bytes at offset %d in answer to a Read of %d that had got %d",
			size, h.Offset, buf.Size, buf.Filled)
	}
	q.responseSegments.Add(1)
	return nil
}

// handleReadRequest checks a Read Request, and queues its response.
func (q *qp) handleReadRequest(payload []byte) *terminateError {
	r := &q.rx
	h := &r.fpdu.hdr
	req, ok := rdmap.ParseReadRequest(payload)
	switch {
	case !ok || !h.Last:
		return violation(rdmap.BadLength, "a Read Request in a frame of %d bytes", mpa.FPDULen(r.fpdu.ulpduLen))
	case h.MSN != r.readMSN+1:
		return violation(rdmap.BadSequence, "Read Request number %d in place of %d", h.MSN, r.readMSN+1)
	case h.Offset != 0:
		return violation(rdmap.BadOffset, "a Read Request at offset %d", h.Offset)
	}
	if req.Len > 0 {
		lease, err := q.domain.Lease(req.SourceSTag, req.SourceOffset, int(req.Len), verbs.RemoteRead)
		if err != nil {
			return accessError(err, rdmap.OpReadRequest, req.SourceSTag, req.SourceOffset, int(req.Len))
		}
		lease.Release()
	}
	r.readMSN++
	r.fpdu.left = 0 // there is nothing to place
	r.forSender.due = true
	return q.queueResponse(req)
}

// currentBuffer returns the buffer of the segment in progress, or nil for a Write.
func (r *receiver) currentBuffer() *softmem.ActiveBuffer {
	switch r.fpdu.op {
	case rdmap.OpWrite:
		return nil
	case rdmap.OpReadResponse:
		return &r.sink
	}
	return &r.recv
}

// place copies p, the next payload of the segment in progress, to its buffer.
func (q *qp) place(p []byte) *terminateError {
	buf := q.rx.currentBuffer()
	if buf == nil {
		return q.placeWrite(p)
	}
	buf.Fill(p)
	return nil
}

// endSegment finishes a segment whose payload is placed and whose CRC is right.
func (q *qp) endSegment() *terminateError {
	r := &q.rx
	h := &r.fpdu.hdr
	if r.first != firstReceived {
		r.first = firstReceived
		r.forSender.due = true
		q.receivedFPDU.Store(true)
	}
	if !h.Last {
		return nil
	}
	switch r.fpdu.op {
	case rdmap.OpWrite:
		if n, ok := notice.Parse(h.Offset); ok && r.fpdu.ulpduLen == ddp.TaggedLen {
			q.handleNotice(n)
		}
	case rdmap.OpReadRequest: // it has no completion at this end
	case rdmap.OpReadResponse:
		r.sink.Finish()
		r.forSender.readsAnswered++
		r.forSender.due = true
	default:
		r.sendMSN++
		if !r.recv.InUse {
			break // the Send was the ready-to-receive message
		}
		c := verbs.Completion{ID: r.recv.ID, Op: verbs.OpRecv, Len: uint32(r.recv.Filled)}
		if r.fpdu.op.Invalidates() {
			if err := q.domain.Invalidate(h.STag); err != nil {
				return violation(rdmap.CannotInvalidate, "a Send that invalidates key %#x", h.STag)
			}
			c.Op = verbs.OpRecvInvalidate
			c.Imm = h.STag
		}
		r.recv.Finish()
		q.complete(c)
	}
	return nil
}
