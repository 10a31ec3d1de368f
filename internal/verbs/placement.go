package verbs

// A DirectPlacer is a QP that stores incoming RDMA Writes itself, inside Poll and
// Wait. It can store them straight into a reader's buffer, which saves a copy.
type DirectPlacer interface {
	// SetPlacement applies p until the next call, which may pass nil. Calls to
	// it must not overlap Poll or Wait.
	SetPlacement(p *Placement)
}

// A Placement describes the registered memory to which the peer will write next,
// and a buffer that takes its place.
type Placement struct {
	// Key and Addr are how the peer names the first byte of that memory.
	Key  uint32
	Addr uint64
	// Free is the number of bytes at Addr that hold no delivered data. Data may
	// be stored in them before its checksum has been verified.
	Free int
	// Buf replaces the first len(Buf) bytes at Addr. It is no longer than Free.
	Buf []byte
	// Start and End are zero at first. The queue pair sets them, so that
	// Buf[Start:End] holds what it would otherwise have stored in the region.
	Start, End int
}

// Space returns the part of p.Buf that replaces the start of the n bytes at addr, or nil.
// The filled part of p.Buf has no gaps, so after the first bytes it takes only those that
// follow on. p may be nil.
func (p *Placement) Space(key uint32, addr uint64, n int) []byte {
	if p == nil || p.Key != key {
		return nil
	}
	off := addr - p.Addr
	if off >= uint64(len(p.Buf)) || (p.End > 0 && int(off) != p.End) {
		return nil
	}
	return p.Buf[off:min(int(off)+n, len(p.Buf))]
}

// Placed records that the first n bytes of the Space for addr have been filled.
func (p *Placement) Placed(addr uint64, n int) {
	if n == 0 {
		return
	}
	off := int(addr - p.Addr)
	if p.End == 0 {
		p.Start = off
	}
	p.End = off + n
}

// Store copies the data of a Write into p.Buf as far as it can, and the rest into target,
// which is the registered memory at addr. p may be nil.
func (p *Placement) Store(key uint32, addr uint64, target, data []byte) {
	n := copy(p.Space(key, addr, len(data)), data)
	p.Placed(addr, n)
	copy(target[n:], data[n:])
}
