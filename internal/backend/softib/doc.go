// Package softib is an InfiniBand channel adapter in software. It joins the reliable
// transport of package rc and the connection manager of package cm to any [Network]
// that carries packets, and offers them as a verbs.Provider. Those two packages explain
// the terms of their protocols.
//
// It has no process-wide state and blocks only on channels and timers, so it runs
// under testing/synctest if its Network does.
//
// # Files
//
//	network.go    what a Network must implement
//	provider.go   the Provider
//	ports.go      the set of open ports, and its counters
//	port.go       the state of one local address, and its lock
//	reader.go     which goroutine receives a port's packets
//	input.go      dispatch of received packets
//	output.go     batching of packets to send, and delayed ACKs
//	clock.go      the one timer of a port
//	qp.go         connected queue pairs
//	delivery.go   their report of the round trip and of progress
//	source.go     their receives that are posted without buffers
//	dial.go       the active side of a connection
//	listen.go     the passive side
//	handshake.go  what both sides share
//	mtu.go        probing of the path MTU
//	timers.go     the conversion of a user's timeouts
//	peer.go       the state shared by connections to one remote port, and by one route
//	share.go      the division of the receive buffer among peers
//	congestion.go congestion notifications to peers that do not run this package
//	diagnose.go   the causes of a peer's silence
//	keepalive.go  detection of dead peers on idle connections
//	datagram.go   datagram queue pairs
//
// # Locks
//
// Each port has one mutex, port.mu, which guards the port and all its queue pairs,
// listeners and requests. A method whose name ends in Locked needs it. Those that
// release it for a while say so.
//
// Ports.mu comes before port.mu, and so does datagramQP.receiving. The lock of the
// MTU cache and those inside the Network come after it.
//
// # Goroutines
//
// Each open port has one goroutine, the background reader, which receives packets when
// no application goroutine does. The port's timer runs onTimer on a goroutine of the
// timer's own. All other work is done by the application's calls.
package softib
