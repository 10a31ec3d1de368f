package shm

import (
	"os"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/base/ring"
)

// minPiece is the least data for which a long message starts a record at the end of a block.
const minPiece = 4 * lineSize

var pageSize = os.Getpagesize()

// A blockState says what a writer has done with a block.
type blockState uint8

const (
	untouched blockState = iota // it takes no memory
	stale                       // it is free, and has not been used since the last trim
	free
	inUse
)

func takesMemory(s blockState) bool { return s != untouched }

// A writer adds records to one ring.
type writer struct {
	memory segment
	side   side
	// index and block are those of the block being filled, and offset is where its next record goes.
	index  int
	block  *[blockSize]byte
	offset int
	// cleared is where the lines end that are known to hold no header.
	cleared int

	states [blockCount]blockState
	// filled lists the earlier blocks that the peer has yet to release, oldest first.
	filled ring.Queue[uint8]
	// released counts the blocks that have left filled.
	released uint64
	// records counts those published, other than jumps, and recordsAtTrim is the count at the last trim.
	records, recordsAtTrim uint64
	// otherBlocks means that a block other than the current one takes memory.
	otherBlocks bool
	// reused means that the current block still has the pages of an earlier use.
	reused bool
}

func (w *writer) init(memory segment, s side) {
	w.memory, w.side = memory, s
	w.block = memory.block(s, 0)
	w.states[0] = inUse
}

// reserve returns the place for the next record's data: all of size bytes, or a good part
// of them. It returns false if the ring is full.
func (w *writer) reserve(size int) (data []byte, ok bool) {
	if w.offset+recordSize(min(size, minPiece)) > recordsEnd && !w.jump() {
		return nil, false
	}
	start := w.offset + dataOffset(size)
	return w.block[start : start+min(size, recordsEnd-start)], true
}

// publish shows the peer the record whose data has been put where reserve said.
func (w *writer) publish(h *header) {
	record := headerAt(w.block, w.offset)
	w.offset += recordSize(h.size)
	w.clearThrough(w.offset)
	record.publish(h)
	w.records++
	if h.size <= maxShortData {
		// The next record may be as short. Taking its lines from the peer's cache now saves time then.
		w.clearThrough(min(w.offset+2*lineSize, recordsEnd))
	}
}

// clearThrough makes sure that no line from w.offset to last has old data that would be taken
// for a record.
func (w *writer) clearThrough(last int) {
	w.cleared = max(w.cleared, w.offset)
	for ; w.cleared <= last; w.cleared += lineSize {
		headerAt(w.block, w.cleared).first = 0
	}
}

// allHandled reports whether the peer says that it has carried out every record.
func (w *writer) allHandled() bool {
	handled := w.memory.control(w.side.peer()).handled.Load()
	orderForRaceDetector()
	return handled == w.records
}

// grown reports whether the ring takes more than one page of memory.
func (w *writer) grown() bool { return w.otherBlocks || w.reused || w.cleared > pageSize }

// jump moves on to another block, and reports whether one was free.
func (w *writer) jump() bool {
	w.reclaim()
	next := slices.IndexFunc(w.states[:], func(s blockState) bool { return s != inUse })
	if next < 0 {
		return false
	}
	record := headerAt(w.block, w.offset)
	w.filled.Push(uint8(w.index))
	w.reused = takesMemory(w.states[next])
	w.states[next] = inUse
	w.index, w.block, w.offset = next, w.memory.block(w.side, next), 0
	w.otherBlocks = true
	w.cleared = 0
	w.clearThrough(0)
	record.publish(&header{kind: kindJump, imm: uint32(next)})
	return true
}

// reclaim frees the blocks that the peer has released. A false count harms only what that
// peer is sent.
func (w *writer) reclaim() {
	released := w.memory.control(w.side.peer()).released.Load()
	for ; w.released < released && w.filled.Len() > 0; w.released++ {
		w.states[w.filled.Pop()] = free
	}
}

// trim gives back the memory of the blocks that have been free since its last call, or of all the
// free ones if nothing has been written since then.
func (w *writer) trim() {
	w.reclaim()
	idle := w.records == w.recordsAtTrim
	w.recordsAtTrim = w.records
	unwanted := stale
	if idle {
		unwanted = free
	}
	w.filled.Shrink()
	w.otherBlocks = false
	for i := 0; i < blockCount; i++ {
		first := i
		for i < blockCount && w.states[i] <= unwanted {
			i++
		}
		if slices.ContainsFunc(w.states[first:i], takesMemory) {
			clear(w.states[first:i])
			w.discard(first, i-1)
		}
		if i < blockCount && i != w.index {
			w.otherBlocks = true
			if w.states[i] == free {
				w.states[i] = stale
			}
		}
	}
	if idle && !w.otherBlocks && w.grown() {
		w.jump() // the pages of a block can be freed only once the peer has left it
	}
}

// discard frees the whole pages of the blocks from first to last.
func (w *writer) discard(first, last int) {
	a, b := blockOffset(w.side, first), blockOffset(w.side, last)
	start := (min(a, b) + pageSize - 1) &^ (pageSize - 1)
	end := (max(a, b) + blockSize) &^ (pageSize - 1)
	if start < end {
		discardPages(w.memory[start:end])
	}
}
