package plain

import (
	"fmt"

	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

var errDisconnected = fmt.Errorf("%w: TCP was reset or timed out", verbs.ErrPeerLost)

// Snapshot returns the connection's state. It sends nothing, and waits for no other call.
func (c *Conn) Snapshot() closing.Snapshot {
	s := closing.Snapshot{WriteClosed: c.writeShutdown.Load(), Closing: c.closed.Load(), Err: c.loss()}
	// A read that holds the lock takes these bytes before it blocks.
	if c.reading.TryLock() {
		s.Unread = int64(len(c.unread))
		c.reading.Unlock()
	}
	tcp, err := c.tcpState()
	if err != nil {
		return s
	}
	s.Unread += c.unreadInSocket()
	s.RoundTrip = tcp.roundTrip
	s.PeerClosed = tcp.peerClosed || tcp.disconnected
	s.Unacked = tcp.unacked
	if s.WriteClosed {
		s.Unacked = max(s.Unacked-1, 0) // TCP counts its FIN as a byte
	}
	// The socket's error is not asked for, since the application would then never get it.
	if s.Err == nil && tcp.disconnected && !s.WriteClosed {
		s.Err = errDisconnected
	}
	return s
}

// unreadInSocket returns how many bytes the kernel holds for reading, or zero if that is
// unknown.
func (c *Conn) unreadInSocket() (n int64) {
	if raw := c.rawSocket(); raw != nil {
		_ = raw.Control(func(fd uintptr) { n = readUnread(fd) }) // a closed socket holds none
	}
	return n
}
