package softiwarp

import (
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ddp"
	"github.com/rdmaconn/rdmaconn/internal/wire/rdmap"
)

const (
	// emptySTag goes with messages that have no bytes. Chelsio's adapters
	// refuse 0 even then.
	emptySTag = 1
	// sinkSTag names the buffer of the oldest Read. It is in no protection
	// domain, so nothing but that Read's response can reach the buffer.
	sinkSTag = 1
)

// fill frames what is ready to go, and reports whether it stopped only because
// b is full. Read Responses and the send queue take turns, message by message.
func (q *qp) fill(b *batch) (full bool, fault *terminateError) {
	t := &q.tx
	for {
		var w *work
		if t.next < t.works.n {
			if w = t.works.at(t.next); w.read && t.reads >= max(q.info.InitiatorDepth, 1) {
				w = nil
			}
		}
		switch {
		case t.responses.n > 0 && (t.responding || w == nil):
			t.responding = true
			if done, fault := q.frameResponse(b, t.responses.at(0)); !done {
				return fault == nil, fault
			}
			t.responses.pop()
			t.responding = false
		case w != nil:
			if !q.frameWork(b, w) {
				return true, nil
			}
			w.end = t.written + uint64(b.size)
			t.next++
			t.responding = t.responses.n > 0
		default:
			if t.probeDue {
				t.probeDue = !q.frameWork(b, &work{op: verbs.OpWrite, key: emptySTag})
			}
			return t.probeDue, nil
		}
	}
}

// frameWork frames as much of w as fits, and reports whether that was all.
func (q *qp) frameWork(b *batch, w *work) bool {
	t := &q.tx
	var h ddp.Header
	switch {
	case w.read:
		if !b.fits(rdmap.ReadRequestLen) {
			return false
		}
		t.reads++
		t.readMSN++
		h = rdmap.OpReadRequest.Header()
		h.MSN = t.readMSN
		b.begin(&h, rdmap.ReadRequestLen)
		b.copied = rdmap.ReadRequest{SinkSTag: sinkSTag, Len: uint32(w.size), SourceSTag: w.key, SourceOffset: w.addr}.Append(b.copied)
		b.end()
		return true
	case w.op == verbs.OpFlush:
		return true
	case w.op == verbs.OpWrite:
		h = rdmap.OpWrite.Header()
		h.STag, h.Offset = w.key, w.addr
	default:
		h = rdmap.OpSend.Header()
		h.MSN = t.sendMSN + 1
	}
	h.Offset += uint64(w.framed)
	for {
		n := q.layout.payload(w.size - w.framed)
		if !b.fits(n) {
			return false
		}
		w.framed += n
		h.Last = w.framed == w.size
		b.begin(&h, n)
		h.Offset += uint64(n)
		for n > 0 {
			p := takePiece(&t.pieces, n)
			b.add(p)
			n -= len(p)
		}
		b.end()
		if h.Last {
			if !h.Tagged {
				t.sendMSN++
			}
			return true
		}
	}
}

// frameResponse frames as much of r as fits, and reports whether that was all.
// The bytes leave the region under a lease, which a batch takes afresh: none is
// read after a revoke.
func (q *qp) frameResponse(b *batch, r *response) (done bool, fault *terminateError) {
	left := int(r.Len) - r.framed
	if b.leased || !b.fits(q.layout.payload(left)) {
		return false, nil
	}
	var source []byte
	if left > 0 {
		lease, err := q.domain.Lease(r.SourceSTag, r.SourceOffset+uint64(r.framed), left, verbs.RemoteRead)
		if err != nil {
			return false, refusal(err, rdmap.OpReadRequest, r.SourceSTag, r.SourceOffset, int(r.Len))
		}
		// The region's owner may change it at any time, and a CRC has to match
		// the bytes that are sent. With CRCs, then, a copy is what goes out.
		if source = lease.Buf; q.terms.useCRC || left < 16*copyBelow {
			defer lease.Release()
		} else {
			b.lease, b.leased = lease, true
		}
	}
	h := rdmap.OpReadResponse.Header()
	h.STag = r.SinkSTag
	for {
		n := q.layout.payload(len(source))
		if !b.fits(n) {
			return false, nil
		}
		h.Offset, h.Last = r.SinkOffset+uint64(r.framed), n == len(source)
		b.begin(&h, n)
		if b.leased {
			b.add(source[:n])
		} else {
			b.copy(source[:n])
		}
		b.end()
		source, r.framed = source[n:], r.framed+n
		if h.Last {
			return true, nil
		}
	}
}
