package verbs

import (
	"context"
	"net"
	"time"
)

// A TCPConfig says how a provider with Traits.OverTCP shares its listener's TCP port.
type TCPConfig struct {
	// Adopted, if not nil, is used in place of a new socket. The Listener closes it.
	// If its Accept fails for good, Next fails with that error.
	Adopted net.Listener
	// Plain, if not nil, takes over each connection that does not begin with a request.
	// It may block until ctx ends, which the Listener's Close brings about. Once many
	// calls block, further peers wait in the system's backlog.
	Plain func(ctx context.Context, c PlainConn)
	// PlainWait is how long a peer may be silent before its connection counts as plain.
	// The provider adds a few round trips.
	PlainWait time.Duration
}

// A PlainConn is a connection from a client that speaks no RDMA. It has no deadline set.
type PlainConn struct {
	Conn net.Conn
	// Unread holds the bytes that have been read from Conn. There are normally none.
	Unread []byte
	// Reason says why the connection counts as plain.
	Reason error
	// Screen is set if the client has been silent so far, and so may yet send a request.
	// Call it with the first input. If that is a request, Screen asks the client to
	// connect again, and returns an error. Conn is then of no further use.
	Screen func(first []byte) error
}

// A TCPListener is the Listener of a provider with Traits.OverTCP.
type TCPListener interface {
	// TCP returns the listening socket, or the adopted listener.
	TCP() net.Listener
	// EndPlainWaits shortens the waits of the connections that are silent now to about
	// 100 ms at most. It returns once each has shown itself not to be plain, or Plain has
	// returned for it, or the Listener is closed.
	EndPlainWaits()
	// CloseTCP closes the listening socket alone, and shortens the waits likewise. It returns
	// once every connection that came from it has been dropped, passed to Plain, or returned
	// by a Next that has been followed by another, or once the Listener is closed.
	CloseTCP()
}
