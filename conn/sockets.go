package conn

import (
	"iter"
	"net"
	"time"
)

// A Socket describes one connection or listener of the process at one moment. Fields
// that do not apply to its kind are zero.
type Socket struct {
	// ID numbers the process's sockets from 1, in the order in which they were opened.
	ID   uint64
	Kind SocketKind
	// Opened is when the handshake ended, or the port was bound.
	Opened time.Time
	// Dialed means that this end made the connection.
	Dialed bool
	// Local and Remote are the addresses that the application sees. Remote is nil for a
	// listener, and for a PacketConn that was not dialed. The caller must not change them.
	Local, Remote net.Addr

	// State says whether it is open, closing or has failed. With SocketStuck, the fields
	// below are zero.
	State SocketState
	// Err is the cause of SocketFailed.
	Err error

	// Info is that of a stream or an endpoint. It has the provider and the device.
	Info Info
	// Fallback holds the entries of Info.Others that explain why the connection is plain TCP,
	// or has fallen back to software.
	Fallback []Attempt
	// Unread counts the bytes that have arrived at a stream or an endpoint, and have not
	// been read. Unacked counts those that have been written or sent, and are not known
	// to have reached the peer.
	Unread, Unacked int64
	// Latency is the smoothed round-trip time. A single path through an InfiniBand or RoCE
	// adapter does not measure it and has zero, and shared memory has a fixed estimate.
	// [Conn.Ping] measures it on those too.
	Latency time.Duration

	// Bindings are those of a listener or a PacketConn: see [Listener.Bindings].
	Bindings []Attempt
	// Waiting counts the connections or requests that a listener holds for the
	// application, and Backlog is the limit on them.
	Waiting, Backlog int

	// These are the counters of a stream, an endpoint and a PacketConn.
	Stats         Stats
	EndpointStats EndpointStats
	PacketStats   PacketStats
}

// A SocketKind says which type a [Socket] describes. Later versions may add kinds.
type SocketKind string

// The kinds of socket.
const (
	KindStream           SocketKind = "stream"            // a Conn
	KindEndpoint         SocketKind = "endpoint"          // an Endpoint
	KindPacket           SocketKind = "packet"            // a PacketConn
	KindListener         SocketKind = "listener"          // a Listener
	KindEndpointListener SocketKind = "endpoint-listener" // an EndpointListener
)

// A SocketState is the state of a [Socket]. Later versions may add states.
type SocketState string

// The states of a socket.
const (
	// SocketOpen carries data in both directions.
	SocketOpen SocketState = "open"
	// SocketWriteClosed follows [Conn.CloseWrite], while the peer may still write.
	SocketWriteClosed SocketState = "write-closed"
	// SocketPeerClosed means that the peer writes no more, and that the application has
	// yet to call Close. It is like TCP's CLOSE-WAIT.
	SocketPeerClosed SocketState = "peer-closed"
	// SocketClosing means that Close has been called, and has not returned.
	SocketClosing SocketState = "closing"
	// SocketFailed has ended with an error, and the application has yet to call Close.
	SocketFailed SocketState = "failed"
	// SocketListening is a listener that takes new connections.
	SocketListening SocketState = "listening"
	// SocketDraining is a listener that takes no more, but still has its port: see
	// [Listener.Drain] and [Listener.Graceful].
	SocketDraining SocketState = "draining"
	// SocketStuck could not be read within a second, as when a device's driver hangs. A
	// connection whose Read, Write or Close is waiting for the peer is not stuck.
	SocketStuck SocketState = "stuck"
)

// Sockets lists the process's connections and listeners, as the command ss lists a host's
// TCP sockets. A connection is in the list from the end of its handshake, which can be
// before Accept, until its Close returns. Package debugpage serves the list over HTTP.
//
// Each iteration covers the sockets that were open when it began. They come oldest first,
// except that one which is slow to read does not hold up the rest. Listing sends nothing,
// and keeps no connection from being closed by the garbage collector. The body of the
// loop may take its time, and may dial or close.
func Sockets() iter.Seq[Socket] {
	return func(yield func(Socket) bool) { inspectAll(process.list(), yield) }
}
