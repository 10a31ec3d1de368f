// Package rc is InfiniBand's reliable connected (RC) transport, as a state machine
// that does no I/O and reads no clock.
//
// # Terms
//
// A queue pair ([QP]) is one end of a connection, and has two halves. The requester
// sends the local application's Sends, Writes and Reads. The responder carries out
// the peer's.
//
// Every request packet has a packet sequence number (PSN) of 24 bits. A Read request
// uses one PSN for each packet of its response. The responder accepts packets only in
// order, and answers with an ACK, which covers all earlier packets, or with a NAK. A
// sequence NAK reports a gap, and the requester retransmits everything from there
// (go-back-N). An RNR NAK ("receiver not ready") reports that no receive was posted,
// and the requester waits before it retransmits. Any other NAK ends the connection.
//
// The owner is the code that feeds a queue pair with packets and tells it the time.
//
// # Differences from an adapter
//
// Adapters expect a network that loses nothing, and this package does not. It times
// retransmissions from a round-trip estimate, keeps a congestion window, paces its
// packets, and splits a long Read into several requests. To the peer these are all legal
// choices. The queue pairs that take one route share the first three. See [Path].
//
// Between two ends that both run this package, ACKs also carry a receive window,
// and a NAK may be repeated. See [Peer].
//
// # Files
//
//	qp.go          the QP, its settings and its completions
//	requester.go   the send queue
//	transmit.go    the sending of requests, within the windows
//	batch.go       the shaping of Writes for segmentation offload
//	recovery.go    the handling of ACKs, NAKs and Read responses
//	rtt.go         the round-trip estimate
//	timeout.go     the retransmission timeout
//	liveness.go    when a queue pair gives up on its peer
//	delivery.go    the report of the round trip and of progress
//	congestion.go  the congestion window
//	pacer.go       the spreading of a window over the round trip
//	path.go        what queue pairs on one route share
//	probe.go       keepalives and MTU probes
//	peer.go        the window that queue pairs to one port share
//	responder.go   the receive queue, and the peer's Sends and Writes
//	source.go      receives that are posted without buffers
//	read.go        the peer's Reads
//	ack.go         the sending of ACKs, NAKs and congestion notifications
//
// # Concurrency
//
// The package has no locks and no goroutines, and is not safe for concurrent use. The
// queue pairs of one [Peer] share state, so one lock of the owner's must cover them all.
// Times are durations since any fixed moment.
package rc
