// Package softiwarp implements iWARP in software, over the system's TCP, as a
// verbs.Provider.
//
// # Terms
//
// iWARP is three protocols on one TCP connection. RDMAP (RFC 5040) defines the
// messages: Send, RDMA Write, Read Request, Read Response, and Terminate, which
// reports a fatal error. DDP (RFC 5041) cuts each message into segments, whose
// headers say where their payload belongs. MPA (RFC 5044 and RFC 6581) opens the
// connection with a Request and a Reply, and then frames each segment.
//
//   - An FPDU is MPA's frame: a length, one DDP segment, padding and a CRC. MPA
//     calls the segment a ULPDU.
//   - A tagged buffer is memory that the sender names by a key (an STag) and an
//     address. Writes and Read Responses go to tagged buffers.
//   - An untagged buffer is a posted receive. Sends fill those in order, and each
//     carries a message sequence number (MSN).
//   - Placement is storing a segment's payload in its buffer.
//   - The sink of a Read is the local buffer that its response fills.
//   - ORD and IRD are the outbound and inbound Read depths: how many Reads an end
//     may have in flight, and how many it serves at once.
//   - The initiator is the end that dials, and the responder is the end that
//     accepts. The responder may not send until it has received an FPDU, so the
//     initiator begins with an empty ready-to-receive (RTR) message.
//   - A probe is an empty Write, which the peer's TCP has to acknowledge.
//   - A record is a write with which TCP begins a new segment. See layout.go.
//   - A notice is an empty Write whose address tells another software end something.
//     A heartbeat is the notice that shows an end to be alive through a proxy.
//   - siw is Linux's software iWARP driver. Several of its faults need workarounds.
//
// # Files
//
//   - provider.go, config.go and qp.go define the Provider and the queue pair.
//   - dial.go, listen.go, accept.go, handshake.go, negotiate.go, syn.go, open.go
//     and startup.go set up a connection. close.go and linger.go end it.
//   - backlog.go empties the kernel's accept queue for a listener that drains.
//   - halfopen.go and request.go read a Request for the listener, and plain.go passes on
//     the clients that send none. tcpconn.go reaches past an adopted listener's wrappers.
//   - mapped.go finds a listener that a port mapper has moved, with package portmap.
//   - errors.go describes Terminates, and errno.go the system's errors.
//   - send.go holds the send queue. frame.go, layout.go and batch.go turn it into
//     FPDUs, transmit.go writes them, flush.go confirms their delivery, and
//     delivery.go reports their progress.
//   - poll.go implements Poll and Wait. receive.go reads the socket, fpdu.go and
//     segment.go check the input, and placement.go stores it. source.go finds a Send's buffer.
//   - timeouts.go and watchdog.go detect a dead peer. path.go shares their evidence
//     with other connections, and notices.go finds and sees past a proxy.
//   - socket*.go, iovec_*.go, peek_*.go, sys_*.go and flowlabel_linux.go make the system calls.
//
// # Goroutines
//
// An open queue pair normally has no goroutine. PostSend writes to the socket,
// and Poll and Wait read from it. The exceptions are these:
//
//   - The background writer ([qp.writeInBackground]) starts when output is left
//     over after a turn of writing, and ends when none is.
//   - [qp.linger] starts if a queue pair is closed with undelivered output. It ends
//     when that is delivered, when the peer leaves, or after the failure timeout
//     without progress.
//   - A [portableSocket] reads ahead from its first read until it fails or closes.
//   - Timers for the watchdog, for flushes, for heartbeats and for the first probes
//     run their functions under tx.mu. [qp.stop] stops them.
//   - A path starts a short-lived goroutine to wake a paused watchdog.
//   - A dial whose SYN is unanswered for a second has one that asks the port mapper.
//   - A listener has one goroutine that accepts, and one for each half-open
//     connection. Its Close waits for them all.
//
// # Locks
//
// A queue pair's locks are taken in this order:
//
//  1. qp.awaitMu lets one goroutine at a time wait for input on the socket.
//  2. qp.rx.mu guards the receiver.
//  3. qp.tx.mu guards the sender, its layout, the timers and what the notices have said.
//  4. qp.mu guards the posted buffers, the completions and the cause of failure.
//
// Methods that receive run under rx.mu, and methods that send run under tx.mu.
// A softmem.Lease may be taken under either, and the locks of package liveness
// under tx.mu. A halfOpen's lock may be taken under its listener's. Those of a halfOpen, a request
// and a portableSocket guard only their own fields, and no other is taken under them.
package softiwarp
