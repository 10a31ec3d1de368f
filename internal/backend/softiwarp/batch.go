package softiwarp

import (
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/wire/ddp"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
)

const (
	// batchBytes is the size from which a batch takes no more large frames.
	batchBytes = 512 << 10
	// batchPieces is the most pieces in one system call.
	batchPieces = 128
	// copyBelow is the size under which copying beats a piece of its own.
	copyBelow = 1024
)

// A batch gathers whole FPDUs for one system call. Headers and small payloads
// are copied together, and large payloads stay where they are.
type batch struct {
	layout layout
	pieces [][]byte
	copied []byte
	cut    int // copied[:cut] is in pieces
	size   int // of the FPDUs that have been begun

	// The FPDU in the making. crc covers what precedes copied[summed:].
	useCRC   bool
	ulpduLen int
	crc      uint32
	summed   int

	// lease keeps a region open while pieces point into it, if leased.
	lease  softmem.Lease
	leased bool
}

var batches = sync.Pool{New: func() any { return &batch{pieces: make([][]byte, 0, batchPieces)} }}

// fits reports whether an FPDU with n bytes of payload may be added. Small ones
// still may once it is full, to save the end of a message a call of its own.
func (b *batch) fits(n int) bool {
	limit := batchBytes
	if n < 8*copyBelow {
		limit += batchBytes / 4
	}
	return b.size+n <= limit && len(b.pieces)+2*maxSegments < batchPieces && b.layout.admits(b.size, n)
}

// begin starts an FPDU that will have n bytes of payload.
func (b *batch) begin(h *ddp.Header, n int) {
	b.ulpduLen, b.crc, b.summed = h.Len()+n, 0, len(b.copied)
	b.size += mpa.FPDULen(b.ulpduLen)
	b.copied = h.Append(mpa.AppendLength(b.copied, b.ulpduLen))
}

// add adds payload that stays unchanged until the batch is reset.
func (b *batch) add(p []byte) {
	if len(p) < copyBelow {
		b.copy(p)
		return
	}
	if b.useCRC {
		b.crc = mpa.Sum(mpa.Sum(b.crc, b.copied[b.summed:]), p)
		b.summed = len(b.copied)
	}
	b.pieces = append(b.gather(), p)
}

func (b *batch) copy(p []byte) { b.copied = append(b.copied, p...) }

func (b *batch) end() { b.copied = mpa.AppendTrailer(b.copied, b.ulpduLen, b.useCRC, b.crc, b.summed) }

// gather returns everything so far, in order.
func (b *batch) gather() [][]byte {
	if b.cut < len(b.copied) {
		b.pieces, b.cut = append(b.pieces, b.copied[b.cut:]), len(b.copied)
	}
	return b.pieces
}

// tail returns a copy of all but the first n bytes.
func (b *batch) tail(n int) *block {
	k := borrow(b.size - n)
	k.b = k.b[:0]
	for _, p := range b.gather() {
		skip := min(n, len(p))
		k.b, n = append(k.b, p[skip:]...), n-skip
	}
	return k
}

func (b *batch) reset() {
	if b.leased {
		b.lease.Release()
		b.lease, b.leased = softmem.Lease{}, false
	}
	clear(b.pieces)
	b.pieces, b.copied, b.cut, b.size = b.pieces[:0], b.copied[:0], 0, 0
}
