// Package stream is a byte stream over one queue pair. On the wire it is
// librdmacm's rsockets, with the extensions that docs/wire.md describes. It
// returns bare errors, which package conn wraps.
//
// # How data moves
//
// The receiver owns a window of registered memory, which is memory that the
// device may reach. It cuts the window into chunks, and announces each chunk by
// writing its address into a small table in the sender's memory. The sender
// fills the chunks in order with RDMA Writes, which the receiver's processor does
// not see. It therefore follows each piece with a 32-bit message, a word, that
// gives the length. A chunk is announced again once the application has read it.
//
// Long writes are cut into pieces, so that they can be read as they arrive. Short
// ones are joined while credits are scarce, so that they can fill a long link.
//
// # Terms
//
//   - A credit allows one data message. Each word uses up a receive that the
//     peer has posted, so the peer grants only as many credits as it can take.
//   - The bounce buffer is registered memory into which written data is copied,
//     because an adapter cannot send from ordinary memory.
//   - Held data has been written, and waits for later writes to join it.
//   - To spill is to copy unread data from the window to the heap, so that the
//     peer can go on writing.
//   - A proof of delivery is a request (verbs.OpFlush) that completes only when
//     everything posted before it has reached the peer.
//   - An extended peer is another rdmaconn peer. A plain rsockets peer, which
//     docs/wire.md calls stock, knows none of the extensions.
//
// # States
//
// A Conn is made of parts, and the type of each state lists its transitions:
//
//   - sender (Conn.out) has a postState, and a proofState with the proofs in flight.
//   - closeState has an endState for each end: open, write shut down, or closed. Its
//     disconnectState follows the last message.
//   - spillCheck has a spillState. receiver (Conn.in) and idleCheck need no such type.
//
// Failure can come in any of these states. Conn.fail records it in Conn.err,
// after which nothing more is sent or received.
//
// # Files
//
//   - Opening: open.go, hello.go, refusal.go and commit.go. Closing: close.go.
//   - Receiving: read.go, peek.go, receiver.go, recvqueue.go, window.go and placement.go.
//   - Sending data: write.go, copyfrom.go, writeerror.go, hold.go, message.go, sender.go,
//     sendqueue.go and bounce.go. Sending all else: control.go, proof.go and ping.go.
//   - Memory: budget.go, growth.go, idle.go, trim.go, spill.go and devicecalls.go.
//   - Time: roundtrip.go and timer.go.
//   - The non-blocking API for package multipath: nonblocking.go.
//   - The state, for the list of sockets: snapshot.go.
//   - Formats and constants: wire.go and limits.go.
//
// # Locks
//
// A Conn has one lock, the mutex of its progress.Driver, which guards every field
// that changes. Exported methods take it, and other methods expect it to be held
// unless they say otherwise. It is taken after multipath.Conn's lock, and before
// the queue pair's own. The memory budgets that streams share are atomic.
//
// The lock is dropped to wait, to post, to copy much data and to call other
// people's code. Any state can change meanwhile, and the stream can fail. Methods
// that may drop the lock have MayUnlock in their names, or say so in their
// comments. The driver's Wait, Sleep and Enter drop it too. It is never held while a
// device registers memory, deregisters it or closes the queue pair.
//
// # Goroutines
//
// A blocked call polls the queue pair itself, and the driver polls in the background
// while there is no such call. If data is held and nobody is polling, one goroutine
// polls until it has been sent. Five timers, in hold.go, proof.go, idle.go, trim.go
// and spill.go, run short checks. Conn.fail stops all of these. A close that package
// closing finishes in the background has a goroutine there. On a device, each
// registration and deregistration has a goroutine, as has closing the queue pair.
package stream
