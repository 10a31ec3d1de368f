package softiwarp

import (
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
	"github.com/rdmaconn/rdmaconn/internal/wire/ddp"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
)

const (
	// batchBytes is the size from which a batch takes no more large FPDUs.
	batchBytes = 512 << 10
	// batchPieces is the most pieces in one system call.
	batchPieces = 128
	// copyBelow is the size below which copying a payload is cheaper than passing
	// it to the system as a separate piece.
	copyBelow = 2048
)

// A batch gathers whole FPDUs for one system call. Headers and small payloads
// are copied into one buffer, and large payloads stay where they are.
type batch struct {
	pieces   [][]byte
	copied   []byte
	gathered int // copied[:gathered] is already in pieces
	size     int // the total size of the FPDUs that have been begun

	// These fields describe the FPDU that is being built. Its running CRC covers
	// everything before copied[crcFrom:].
	useCRC   bool
	ulpduLen int
	crc      uint32
	crcFrom  int

	// If hasLease is set, pieces point into a region, and lease keeps it registered.
	lease    softmem.Lease
	hasLease bool
}

var batchPool = sync.Pool{New: func() any { return &batch{pieces: make([][]byte, 0, batchPieces)} }}

// fits reports whether an FPDU with n bytes of payload may be added. Small ones may
// exceed batchBytes, so that the end of a message needs no system call of its own.
func (b *batch) fits(n int) bool {
	limit := batchBytes
	if n < 4*copyBelow {
		limit += batchBytes / 4
	}
	return b.size+n <= limit && len(b.pieces)+2*maxSegments < batchPieces
}

// beginFPDU starts an FPDU that will have n bytes of payload.
func (b *batch) beginFPDU(h *ddp.Header, n int) {
	b.ulpduLen = h.Len() + n
	b.crc = 0
	b.crcFrom = len(b.copied)
	b.size += mpa.FPDULen(b.ulpduLen)
	b.copied = h.Append(mpa.AppendLength(b.copied, b.ulpduLen))
}

// add adds payload, which must stay unchanged until the batch is reset.
func (b *batch) add(p []byte) {
	if len(p) < copyBelow {
		b.addCopy(p)
		return
	}
	if b.useCRC {
		b.crc = mpa.Sum(b.crc, b.copied[b.crcFrom:])
		b.crc = mpa.Sum(b.crc, p)
		b.crcFrom = len(b.copied)
	}
	b.pieces = append(b.gather(), p)
}

// addCopy adds a copy of p as payload.
func (b *batch) addCopy(p []byte) { b.copied = append(b.copied, p...) }

// endFPDU adds the padding and the CRC.
func (b *batch) endFPDU() {
	b.copied = mpa.AppendTrailer(b.copied, b.ulpduLen, b.useCRC, b.crc, b.crcFrom)
}

// gather returns everything that has been added, in order.
func (b *batch) gather() [][]byte {
	if b.gathered < len(b.copied) {
		b.pieces = append(b.pieces, b.copied[b.gathered:])
		b.gathered = len(b.copied)
	}
	return b.pieces
}

// copyTail returns a copy of all but the first n bytes.
func (b *batch) copyTail(n int) *bufpool.Buffer {
	tail := bufpool.Get(b.size - n)
	tail.Bytes = tail.Bytes[:0]
	for _, p := range b.gather() {
		skip := min(n, len(p))
		tail.Bytes = append(tail.Bytes, p[skip:]...)
		n -= skip
	}
	return tail
}

// reset empties the batch and releases its lease.
func (b *batch) reset() {
	if b.hasLease {
		b.lease.Release()
		b.lease, b.hasLease = softmem.Lease{}, false
	}
	clear(b.pieces)
	b.pieces = b.pieces[:0]
	b.copied = b.copied[:0]
	b.gathered = 0
	b.size = 0
}
