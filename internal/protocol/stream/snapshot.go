package stream

import "github.com/rdmaconn/rdmaconn/internal/protocol/closing"

// Snapshot returns the stream's state. It sends nothing.
func (c *Conn) Snapshot() closing.Snapshot {
	c.driver.Lock()
	defer c.driver.Unlock()
	s := closing.Snapshot{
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
