package shm

import (
	"sync/atomic"
	"unsafe"
)

// A kind says what a record does. Zero means that the record has not been written yet.
type kind uint8

const (
	kindSend kind = iota + 1
	kindWrite
	// kindRead asks for data. A Read of no bytes is a flush.
	kindRead
	kindResponse
	// kindJump ends a block. Its imm is the number of the next.
	kindJump
)

// flagImmediate marks the last record of a Send or a Write that has immediate data.
const flagImmediate = 0x01

// A header describes a record. A message that is longer than a block takes several.
type header struct {
	kind  kind
	flags uint8
	// size is the length of this record's data.
	size int
	imm  uint32
	// addr and key locate this record's data, or the source of a Read.
	addr uint64
	key  uint32
	// left is the length of the message from this record on, or of a Read.
	left int
}

// A sharedHeader is a header as it lies in a block. Storing first publishes the record.
type sharedHeader struct {
	first     uint64 // kind, flags, size and imm, from the lowest bits up
	addr      uint64
	key, left uint32
}

const (
	headerSize = int(unsafe.Sizeof(sharedHeader{}))
	// maxShortData is the most data that follows its header directly. Longer data begins on
	// the next line, where it is copied faster.
	maxShortData = 2*lineSize - headerSize
	// recordsEnd leaves the last line of a block for the jump.
	recordsEnd = blockSize - lineSize
)

// dataOffset returns where the data of a record begins, given its size.
func dataOffset(size int) int {
	if size <= maxShortData {
		return headerSize
	}
	return lineSize
}

// recordSize returns the room that a record with size bytes of data takes.
func recordSize(size int) int { return (dataOffset(size) + size + lineSize - 1) &^ (lineSize - 1) }

// headerAt returns the header at offset, which is a multiple of lineSize.
func headerAt(block *[blockSize]byte, offset int) *sharedHeader {
	return (*sharedHeader)(unsafe.Pointer(&block[offset]))
}

func (s *sharedHeader) isPublished() bool { return atomic.LoadUint64(&s.first) != 0 }

func (s *sharedHeader) publish(h *header) {
	s.addr, s.key, s.left = h.addr, h.key, uint32(h.left)
	orderForRaceDetector()
	atomic.StoreUint64(&s.first, uint64(h.kind)|uint64(h.flags)<<8|uint64(h.size)<<16|uint64(h.imm)<<32)
}

// load copies s to h, and reports whether it has been published. The loads are atomic so
// that the compiler repeats none of them after h has been checked.
func (s *sharedHeader) load(h *header) bool {
	first := atomic.LoadUint64(&s.first)
	if first == 0 {
		return false
	}
	orderForRaceDetector()
	h.kind, h.flags, h.size, h.imm = kind(first), uint8(first>>8), int(uint16(first>>16)), uint32(first>>32)
	h.addr, h.key = atomic.LoadUint64(&s.addr), atomic.LoadUint32(&s.key)
	h.left = int(atomic.LoadUint32(&s.left) & maxMessage)
	return true
}
