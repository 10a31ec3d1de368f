package plain

import (
	"net"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/tcpsock"
	"github.com/rdmaconn/rdmaconn/internal/protocol/rawconn"
)

// A Socket has the methods of a *net.TCPConn.
type Socket = tcpsock.Socket

// Configure calls f with the socket, and fails if a wrapper hides that.
func (c *Conn) Configure(f func(Socket) error) error {
	switch {
	case c.closed.Load():
		return net.ErrClosed
	case c.socket == nil:
		return rawconn.ErrNoSocket
	}
	return bare(f(c.socket))
}

// rawSocket returns nil if there is no socket.
func (c *Conn) rawSocket() syscall.RawConn {
	if c.socket == nil {
		return nil
	}
	return rawOf(c.socket)
}

// rawOf returns nil if c has no descriptor to give.
func rawOf(c net.Conn) syscall.RawConn {
	if sys, ok := c.(syscall.Conn); ok {
		if raw, err := sys.SyscallConn(); err == nil {
			return raw
		}
	}
	return nil
}

// RawConn returns a syscall.RawConn that gives the socket's own descriptor, except where
// that would pass over data which c or a wrapper holds.
func (c *Conn) RawConn() syscall.RawConn { return rawConn{c} }

type rawConn struct{ c *Conn }

func (r rawConn) Control(f func(fd uintptr)) error {
	raw := r.c.rawSocket()
	if raw == nil {
		return rawconn.ErrNoSocket
	}
	r.c.ensureProbes() // so that they do not replace what f sets
	return bare(raw.Control(f))
}

func (r rawConn) Read(f func(fd uintptr) bool) error {
	c := r.c
	raw := rawOf(c.conn)
	if raw == nil || c.hasUnread() {
		return rawconn.Conn{Stream: c}.Read(f)
	}
	if err := c.ended(); err != nil {
		return err
	}
	return c.translate(raw.Read(f))
}

func (r rawConn) Write(f func(fd uintptr) bool) error {
	c := r.c
	raw := rawOf(c.conn)
	if raw == nil {
		return rawconn.Conn{Stream: c}.Write(f)
	}
	if err := c.beginDirectWrite(); err != nil {
		return err
	}
	defer c.endDirectWrite()
	return c.translate(raw.Write(f))
}

// A tcpState is what TCP knows of the connection.
type tcpState struct {
	// disconnected means that the connection has been reset, has timed out, or has been
	// ended by both sides.
	disconnected bool
	// unacked counts the bytes of output that the peer has yet to acknowledge.
	unacked int64
	// silence is the time since the peer's TCP last sent data or an ack.
	silence time.Duration
	// unanswered counts the retransmissions or probes in a row that have had no answer.
	unanswered int
	// peerClosed means that the peer's FIN has arrived.
	peerClosed bool
	roundTrip  time.Duration
}

func (c *Conn) tcpState() (state tcpState, err error) {
	raw := c.rawSocket()
	if raw == nil {
		return tcpState{}, errNoAcks
	}
	if controlErr := raw.Control(func(fd uintptr) { state, err = readTCPState(fd) }); controlErr != nil {
		return tcpState{}, controlErr
	}
	return state, err
}
