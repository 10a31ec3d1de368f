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
