package verbs

// An Op is a kind of work.
type Op uint8

// The operations of the send queue, then those of the receive queue.
const (
	OpSend Op = iota + 1
	OpSendImm
	OpWrite
	OpWriteImm
	OpRead
	// OpFlush has no data, and completes once all earlier work has reached the
	// peer. With the quirk EarlyCompletion, no other completion proves that.
	// If the back end has no way to prove it, OpFlush completes once that work
	// has been sent, and Prover.Proves is false.
	OpFlush

	OpRecv           // a Send arrived
	OpRecvImm        // a Send with immediate data arrived
	OpRecvInvalidate // a Send arrived that revoked the remote key in Imm
	OpRecvWriteImm   // an RDMA Write with immediate data arrived
)

// IsRecv reports whether op completes a receive.
func (op Op) IsRecv() bool { return op >= OpRecv }

// Flags modify a SendWR.
type Flags uint8

const (
	// Signaled asks for a completion.
	Signaled Flags = 1 << iota
	// Inline has the data taken before PostSend returns, from memory that need
	// not be registered. It is for Sends and Writes of at most Caps.MaxInline.
	Inline
	// Divisible lets the back end carry out a Write as several, the last with the
	// immediate data. The Len of the peer's completion then means nothing.
	Divisible
)

// A Segment is a piece of local memory.
type Segment struct {
	Buf []byte
	// Key is the LocalKey of the region that holds Buf.
	Key uint32
}

// Len returns the number of bytes in segs.
func Len(segs []Segment) int {
	n := 0
	for i := range segs {
		n += len(segs[i].Buf)
	}
	return n
}

// A SendWR is a work request for the send queue.
type SendWR struct {
	// ID comes back in the completion. It is below 1<<56: the other bits are
	// the back end's.
	ID       uint64
	Op       Op
	Flags    Flags
	Segments []Segment
	// RemoteAddr and RemoteKey locate the target of a Write or the source of a
	// Read. They are not checked when the length is zero.
	RemoteAddr uint64
	RemoteKey  uint32
	// Imm is the immediate data, as a number. The wire has it big-endian.
	Imm uint32
}

// A RecvWR is a work request for the receive queue.
type RecvWR struct {
	// ID is as in SendWR.
	ID       uint64
	Segments []Segment
}

// A Completion reports work that succeeded.
type Completion struct {
	ID uint64
	Op Op
	// Len is the number of bytes that arrived, for a receive.
	Len uint32
	Imm uint32
}
