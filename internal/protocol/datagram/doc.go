// Package datagram is the engine behind conn.PacketConn. It sends messages to peers
// that are named by IP address and port, over unreliable datagram queue pairs or,
// in connected mode, over streams.
//
// A datagram is addressed to a queue pair number, not to a port. Service ID
// resolution (SIDR) is the request and reply that find the queue pair for a port,
// much as ARP finds the hardware address for an IP address. A [Table] remembers each
// peer's reply, and sends a new request, called a probe, when the reply may be out
// of date. Only writes start probes, so an idle peer costs nothing but its entry.
//
// In connected mode a peer also has a link, which is a stream that carries messages
// as frames. A shortage is a lack of queue pairs or lockable memory for a link at
// either end. The [Policy] says whether writes then fail or fall back to datagrams.
//
// # Files
//
//   - table.go and config.go create a table, and close.go closes it and its links.
//   - socket.go binds one local address, and addr.go names peers.
//   - send.go and receive.go move messages, and gate.go applies deadlines to them.
//   - peer.go describes one entry of the table, and entries.go finds, adds and
//     evicts entries. control.go lets the application inspect and change them.
//   - probe.go decides when to probe, and sidr.go sends and answers the requests.
//   - policy.go decides when to connect, handshake.go dials and accepts, and link.go
//     runs a connection.
//   - events.go has the events and counters, and wire.go the formats.
//
// # Locks
//
// They are taken in this order:
//
//  1. link.writeLock is held while a frame is written or the link is closed.
//  2. gate.mu guards the deadlines, and the choice of where readers wait.
//  3. The locks of the back ends and of the streams.
//  4. Table.mu guards the peers, the list of sockets and the counters. Back ends call
//     the table with their own locks held, so its holder never calls a back end.
//  5. The lock of the event queue.
//
// Methods whose names end in Locked need Table.mu, and so do all methods of a peer.
// Only waitLocked releases it.
//
// # Goroutines
//
// The caller runs [Socket.Serve] for each socket, and in connected mode that starts
// a goroutine to accept links. Each link has one that reads, and briefly others that
// finish a frame or shut the stream down. Each probe, SIDR request and handshake in
// progress has one. Another delivers events while there are any.
package datagram
