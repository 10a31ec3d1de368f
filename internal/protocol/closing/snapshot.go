package closing

import "time"

// A Snapshot says how far a connection has closed, and what it has yet to deliver. It is
// for the list of connections.
type Snapshot struct {
	// Unread counts the bytes that have arrived and have not been read. Unacked counts
	// those that have been written and are not known to have reached the peer.
	Unread, Unacked int64
	// RoundTrip is the smoothed round-trip time, or zero if it is not measured.
	RoundTrip time.Duration
	// WriteClosed means that this end writes no more, and PeerClosed that the peer does not.
	WriteClosed, PeerClosed bool
	// Closing means that Close or Abort has been called.
	Closing bool
	// Err is why the connection has failed. It is nil after an orderly end.
	Err error
}
