package stream

import "time"

// A Snapshot is the state of a connection at one moment, for a list of connections.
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

// Snapshot returns the stream's state. It sends nothing.
func (c *Conn) Snapshot() Snapshot {
	c.driver.Lock()
	defer c.driver.Unlock()
	s := Snapshot{
		Unread:      int64(c.in.window.unread),
		Unacked:     c.unproven(),
		WriteClosed: c.closing.doneWriting(),
		PeerClosed:  c.closing.peerDoneWriting(),
		Closing:     c.closing.closed(),
	}
	if c.err == nil {
		s.RoundTrip = c.qp.Delivery().RoundTrip
	} else if !c.closing.closed() && !c.closing.peerClosed() {
		s.Err = c.err
	}
	return s
}
