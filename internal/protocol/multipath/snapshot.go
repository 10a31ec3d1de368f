package multipath

import "github.com/rdmaconn/rdmaconn/internal/protocol/closing"

// Snapshot returns the state of the connection as a whole, with the round trip of the
// active path. It sends nothing.
func (c *Conn) Snapshot() closing.Snapshot {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := closing.Snapshot{
		Unread:      c.in.received - c.in.read,
		Unacked:     c.unproven(),
		WriteClosed: c.closing.doneWriting(),
		PeerClosed:  c.in.end != noEnd || c.closing.peerClosed(),
		Closing:     c.closing.closed(),
	}
	if c.active != nil {
		s.RoundTrip = c.active.meter.rtt
	}
	if !c.closing.closed() && !c.closing.peerClosed() {
		s.Err = c.err
	}
	return s
}
