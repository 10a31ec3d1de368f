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
}

// A PlainListener is a Listener that can pass connections to TCPConfig.Plain.
type PlainListener interface {
	// EndPlainWaits makes the connections that are silent now count as plain. It returns
	// once Plain has returned for each of them, or the Listener is closed.
	EndPlainWaits()
}
