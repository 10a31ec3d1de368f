package verbs

// A Prover is a QP that can prove delivery with an RDMA Read: the peer answers a
// Read only after it has handled all earlier work. It does so for OpFlush and for
// keepalives.
//
// Without ProveWith it knows none of the peer's memory, so it can only read zero
// bytes. Linux's siw ends the connection if such a Read arrives while it is sending.
type Prover interface {
	// ProveWith makes those Reads fetch the peer's byte at addr into sink, which
	// is one byte with the right RemoteWrite. Both stay registered while the
	// connection is open. It is called at most once, just after the connection opens.
	ProveWith(sink Segment, addr uint64, key uint32)
	// Proves reports whether an OpFlush on the open connection waits for the peer,
	// without using an empty Read that might reach siw.
	Proves() bool
}
