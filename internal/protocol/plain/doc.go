// Package plain gives an ordinary TCP connection the methods of a stream, for a peer
// that speaks no RDMA. It adds nothing to the bytes on the wire, and returns bare errors,
// which package conn wraps.
//
// The connection is normally a *net.TCPConn. It may also be a wrapper, such as one that
// has parsed a PROXY header. Data then passes through the wrapper, and options go to the
// socket beneath it, if that can be found.
//
// # Dead peers
//
// TCP's keep-alive watches an idle peer, but stops while output is waiting. Linux's
// TCP_USER_TIMEOUT covers that time, but also ends a connection whose peer has merely
// stopped reading. So it is not set. A watchdog asks TCP instead whether its
// retransmissions go unanswered.
//
// # Files
//
//   - conn.go reads and writes, copy.go lets the kernel copy, and close.go closes.
//   - screen.go lets a listener check the first input.
//   - errors.go translates TCP's errors, and watchdog.go finds a dead peer.
//   - settings.go applies the options, and socket.go gives access to the socket.
//   - sys_linux.go and sys_other.go ask the system about the connection, and snapshot.go
//     reports on it.
//
// # Locks and goroutines
//
// Conn.reading is held during a read and Conn.writing during a write, as package net holds
// its own. A read that finds the end of the stream may take writing too. The watchdog has
// a timer, which fires once soon after New, and then only while output is waiting.
package plain
