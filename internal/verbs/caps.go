package verbs

// Caps describe one queue pair. They are fixed when it is created.
type Caps struct {
	Limits
	Features
	Quirks Quirks
}

// Limits are the sizes that a queue pair was granted.
type Limits struct {
	// SendDepth and RecvDepth are how many work requests each queue holds.
	SendDepth, RecvDepth int
	// MaxSegments is the most segments in one work request. An RDMA Read is
	// also limited to MaxReadSegments.
	MaxSegments, MaxReadSegments int
	// MaxInline is the most bytes in a request with the Inline flag.
	MaxInline int
	// MaxMessage is the most bytes in one work request.
	MaxMessage int
	// MemoryLimit is how many bytes the whole process may register, or zero if
	// nothing limits that.
	MemoryLimit int64
}

// Features are the optional things that a queue pair can do.
type Features struct {
	// Immediate means that OpSendImm and OpWriteImm work.
	Immediate bool
	// ReceiverNotReady means that a Send is retried if the peer has no receive
	// posted. Without it, such a Send ends the connection.
	ReceiverNotReady bool
	// Invalidate means that a peer's Send with invalidate can revoke a region.
	// Its Domain is then an [Invalidator]. Most devices allow it only for kinds of
	// region that this library does not use.
	Invalidate bool
	// Unregistered means that local segments need no Key.
	Unregistered bool
	// Offloaded means that a device serves and acknowledges the peer's requests
	// while nobody polls, so gaps between polls may be tens of milliseconds.
	Offloaded bool
	// RealTime means that the queue pair runs on the system's clock, so it may
	// share the process's timers. One on a simulated fabric does not.
	RealTime bool
}

// Quirks are the ways in which a transport or driver falls short of what its
// owner would assume. Each needs a workaround above the back end. The zero value
// needs none.
type Quirks struct {
	// EarlyCompletion means that a Send or Write completes before the peer has
	// acknowledged it, as on iWARP. Only OpFlush then proves delivery. Either
	// end may carry that out as an RDMA Read: see [Prover].
	EarlyCompletion bool
	// LateAck means that a receive can complete before the device has sent its
	// acknowledgement. Disconnecting at once would then fail the peer's Send.
	LateAck bool
	// HidesLastAck means that an acknowledgement is never seen if it arrives
	// together with the peer's disconnection, so an OpFlush then fails.
	HidesLastAck bool
	// SlowRevoke means that a response to the peer's Read, once it has begun,
	// keeps reading its region after the region is closed. It has stopped when
	// an OpFlush that was posted later completes.
	SlowRevoke bool
	// ReadSinkNeedsRemoteWrite means that the answer to a Read is placed as a Write
	// of the peer's would be, as on iWARP adapters. The memory that it lands in
	// then needs the right RemoteWrite, and the peer can change it at any time.
	ReadSinkNeedsRemoteWrite bool
}

// ReadSinkAccess returns the right that the local memory of an RDMA Read needs.
func (q Quirks) ReadSinkAccess() Access {
	if q.ReadSinkNeedsRemoteWrite {
		return RemoteWrite
	}
	return LocalWrite
}
