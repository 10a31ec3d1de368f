package shm

import (
	"sync/atomic"
	"unsafe"
)

const (
	// lineSize is that of a processor's cache line. Records begin on one.
	lineSize = 64
	// A ring is a chain of blocks. The sender always takes the first one that is free, so a
	// connection touches only as much memory as it has in flight.
	blockSize  = 16 << 10
	blockCount = 128
	ringSize   = blockCount * blockSize

	// controlSize is the largest page size, so that both rings begin on a page.
	controlSize = 64 << 10
	segmentSize = 2*ringSize + controlSize
)

// A side is one end of a connection.
type side int

const (
	dialer side = iota
	listener
)

func (s side) peer() side { return 1 - s }

// A segment is a connection's shared memory: the dialer's ring, the two controls, and the
// listener's ring. Blocks are numbered outwards from the middle, so that a quiet connection
// needs only one page table.
type segment []byte

// blockOffset returns where block i of the ring that s writes begins.
func blockOffset(s side, i int) int {
	if s == dialer {
		return ringSize - (i+1)*blockSize
	}
	return ringSize + controlSize + i*blockSize
}

func (m segment) block(s side, i int) *[blockSize]byte {
	return (*[blockSize]byte)(m[blockOffset(s, i):])
}

// A control is what one end tells the other beside its records.
type control struct {
	// released counts the blocks of the peer's ring that this end has finished reading.
	released atomic.Uint64
	// handled counts the peer's records, other than jumps, that this end has carried out.
	handled atomic.Uint64
	_       [2*lineSize - 16]byte // processors fetch lines in pairs

	// The peer reads these fields all the time, and they seldom change while both ends are busy.

	// wakeAtReleased, if not zero, asks to be woken when the peer's released reaches it.
	wakeAtReleased atomic.Uint64
	// asleep, if not zero, asks to be woken for the next record. The peer clears it.
	asleep atomic.Uint32
	// ended is an endCode. It is set after the last record.
	ended atomic.Uint32
	_     [2*lineSize - 16]byte
}

func (m segment) control(s side) *control {
	return &(*[2]control)(unsafe.Pointer(&m[ringSize]))[s]
}
