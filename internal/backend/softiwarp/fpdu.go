package softiwarp

import (
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
	"github.com/rdmaconn/rdmaconn/internal/wire/ddp"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
	"github.com/rdmaconn/rdmaconn/internal/wire/rdmap"
)

// An inboundFPDU is the FPDU that the receiver is handling.
type inboundFPDU struct {
	// partial means that the header has been parsed, and the trailer has not.
	partial bool
	op      rdmap.Opcode
	crc     uint32 // covers what has arrived
	// hdr is the DDP header. A tagged offset advances as the payload arrives.
	hdr      ddp.Header
	ulpduLen int
	left     int // the payload that has yet to arrive
	// fault is what is wrong with the header. It is reported only if the CRC is
	// right, since otherwise the header may just have been damaged.
	fault *terminateError
	// unverified is the latest payload of a Write, if that must wait for the CRC
	// before it is placed. See placement.go.
	unverified *bufpool.Buffer
}

// parse handles the start of b and returns how many bytes it used. Zero means that
// it needs more input. The caller holds rx.mu.
func (q *qp) parse(b []byte) (int, *terminateError) {
	f := &q.rx.fpdu
	switch {
	case !f.partial:
		return q.parseHeader(b)
	case f.left == 0:
		return q.parseTrailer(b)
	}
	payload := b[:min(len(b), f.left)]
	if f.fault == nil {
		if fault := q.place(payload); fault != nil {
			return 0, f.annotate(fault, nil)
		}
	}
	q.countPayload(payload)
	return len(payload), nil
}

// parseHeader handles a whole FPDU if b has one, or else the header of a large one.
func (q *qp) parseHeader(b []byte) (int, *terminateError) {
	f := &q.rx.fpdu
	if len(b) < mpa.LengthLen {
		return 0, nil
	}
	f.ulpduLen = mpa.ULPDULen(b)
	size := mpa.FPDULen(f.ulpduLen)
	if f.ulpduLen < ddp.TaggedLen {
		return 0, f.tooShort()
	}
	if len(b) < min(size, smallFPDU) {
		return 0, nil
	}
	whole := len(b) >= size
	if whole && q.negotiated.useCRC && !mpa.Verify(0, b[:size]) {
		return 0, f.badCRC()
	}
	segment := b[mpa.LengthLen:min(len(b), mpa.LengthLen+f.ulpduLen)]
	if !f.hdr.Parse(segment) {
		return 0, f.tooShort()
	}
	payload := segment[f.hdr.Len():]
	f.left = f.ulpduLen - f.hdr.Len()
	fault := q.beginSegment(payload)
	q.countFPDU()
	if whole {
		if fault == nil && f.left > 0 {
			fault = q.place(payload)
		}
		if fault == nil {
			fault = q.endSegment()
		}
		return size, f.annotate(fault, segment)
	}
	n := mpa.LengthLen + f.hdr.Len()
	f.partial = true
	f.fault = f.annotate(fault, segment)
	if !q.negotiated.useCRC {
		return n, f.fault
	}
	f.crc = mpa.Sum(0, b[:n])
	return n, nil
}

// parseTrailer handles the padding and CRC of an FPDU that arrived in parts.
func (q *qp) parseTrailer(b []byte) (int, *terminateError) {
	f := &q.rx.fpdu
	n := mpa.TrailerLen(f.ulpduLen)
	switch {
	case len(b) < n:
		return 0, nil
	case q.negotiated.useCRC && !mpa.Verify(f.crc, b[:n]):
		return 0, f.badCRC()
	case f.fault != nil:
		return 0, f.fault
	}
	f.partial = false
	fault := q.storeUnverified()
	if fault == nil {
		fault = q.endSegment()
	}
	return n, f.annotate(fault, nil)
}

// countPayload records that p, the next payload of a partial FPDU, has arrived.
func (q *qp) countPayload(p []byte) {
	f := &q.rx.fpdu
	if q.negotiated.useCRC {
		f.crc = mpa.Sum(f.crc, p)
	}
	f.left -= len(p)
	if f.hdr.Tagged {
		f.hdr.Offset += uint64(len(p))
	}
}

func (f *inboundFPDU) badCRC() *terminateError {
	return violation(rdmap.BadCRC, "a frame of %d bytes that arrived damaged", mpa.FPDULen(f.ulpduLen))
}

func (f *inboundFPDU) tooShort() *terminateError {
	return violation(rdmap.BadLength, "a segment of %d bytes, shorter than its header", f.ulpduLen)
}

// annotate records in fault the segment that caused it, for the Terminate to quote,
// and returns fault, which may be nil. segment is the start of that segment. If it
// is nil, the header is rebuilt from f.
func (f *inboundFPDU) annotate(fault *terminateError, segment []byte) *terminateError {
	if fault == nil {
		return nil
	}
	if segment == nil {
		h := f.hdr
		if h.Tagged {
			arrived := f.ulpduLen - h.Len() - f.left
			h.Offset -= uint64(arrived)
		}
		segment = h.Append(nil)
	}
	fault.segmentStart = slices.Clone(segment[:min(len(segment), smallFPDU)])
	fault.segmentLen = f.ulpduLen
	return fault
}
