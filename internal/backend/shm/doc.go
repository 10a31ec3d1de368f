// Package shm connects two processes of one host through shared memory, as a verbs.Provider.
//
// # How it works
//
// Each connection has one sealed memfd, which both ends map, and one Unix socket. The memory
// has a ring for each direction. The sender copies its requests into its ring, as records.
// The receiver checks each record and copies its data out, to a posted receive or to
// registered memory. No other memory is ever shared, so the rules for keys and for revoking
// are those of package softmem. docs/wire.md has the formats.
//
// The socket carries the handshake and the memfd. After that a byte on it wakes an end that
// has parked, and its closing shows that the peer has gone, however that happened.
//
// The peer can change any shared byte at any time. Each value is therefore read once, and
// checked before use. No index, length or pointer is kept in shared memory, and nothing waits
// there for the peer.
//
// # Files
//
//   - provider.go defines the Provider, and qp.go the queue pair.
//   - offer.go asks for an offer, makes it and claims it. listen.go and dial.go do that for the
//     provider's own listeners and dials. offersocket.go serves an offer's socket. handshake.go
//     has the messages on the socket, and accept.go answers them.
//   - segment.go lays out the memory. record.go defines the records, writer.go adds them to
//     a ring, and reader.go takes them from one.
//   - send.go holds the send queue, and receive.go carries out the peer's requests.
//     source.go finds a Send's buffer.
//   - poll.go implements Poll and Wait, and close.go ends a connection.
//   - sys_*.go and bell_linux.go make the system calls. race.go and norace.go serve the race detector.
//
// # Goroutines
//
// An open queue pair has none. While its ring is larger than one page, a timer gives back
// the memory that is not in use. A listener has one goroutine that takes requests, and one
// for each open offer. An offer has one for each process that connects to it.
//
// # Locks
//
// A queue pair's locks are taken in this order:
//
//  1. qp.rx.mu guards the receiver. Wait holds it while it spins.
//  2. qp.tx.mu guards the sender.
//  3. qp.mu guards the posted buffers and the cause of failure.
//
// A callerCount's lock is taken alone. The memory and the socket's descriptor are used only
// under one of the first two, and are released under both. A softmem.Lease may be taken
// under either.
package shm
