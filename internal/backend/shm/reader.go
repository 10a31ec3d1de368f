package shm

// A reader takes records from the peer's ring.
type reader struct {
	memory segment
	side   side // the peer's
	block  *[blockSize]byte
	offset int
	// released counts the blocks that it has left.
	released uint64
}

func (r *reader) init(memory segment, peer side) {
	r.memory, r.side = memory, peer
	r.block = memory.block(peer, 0)
}

// hasRecord reports whether peek would find anything.
func (r *reader) hasRecord() bool { return headerAt(r.block, r.offset).isPublished() }

// prefetch begins to fetch the second line of the next record, while its header is being handled.
func (r *reader) prefetch() { headerAt(r.block, min(r.offset+lineSize, recordsEnd)).isPublished() }

// peek copies the header of the next record to h, and reports whether there is one.
func (r *reader) peek(h *header) bool { return headerAt(r.block, r.offset).load(h) }

// take moves past the record that peek found, and returns its data. The data stays in place
// until the next jump, but the peer can change it.
func (r *reader) take(h *header) ([]byte, error) {
	end := r.offset + recordSize(h.size)
	if end > recordsEnd {
		return nil, violation("a record of %d bytes that runs past its block", h.size)
	}
	start := r.offset + dataOffset(h.size)
	r.offset = end
	return r.block[start : start+h.size], nil
}

// jump follows a record of kindJump, and releases the block that it ends.
func (r *reader) jump(h *header) error {
	if h.imm >= blockCount {
		return violation("a jump to block %d", h.imm)
	}
	// Otherwise a peer could leave a loop of blocks behind, which would be read for ever.
	headerAt(r.block, 0).first = 0
	r.block, r.offset = r.memory.block(r.side, int(h.imm)), 0
	r.released++
	r.memory.control(r.side.peer()).released.Store(r.released)
	return nil
}
