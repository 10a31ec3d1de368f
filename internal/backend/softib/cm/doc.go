// Package cm is InfiniBand's connection manager (CM), with the IP addressing that
// Linux's RDMA CM adds to it. It serves both RoCE and InfiniBand ports.
//
// # Messages
//
// Connection managers exchange management datagrams (MADs) between queue pair 1 of
// each port. The active side is the one that dials, and the passive side listens.
//
//	REQ   request: the active side asks for a connection
//	REP   reply: the passive side accepts it
//	RTU   ready to use: the active side confirms the REP
//	REJ   reject: either side refuses or abandons the handshake
//	MRA   message receipt acknowledgement: the receiver asks for more time
//	DREQ  disconnect request, from either side
//	DREP  disconnect reply
//	SIDR  service ID resolution: a request and reply that find a datagram queue pair
//
// Datagrams may be lost, so a REQ, REP, DREQ or SIDR request is retransmitted until it
// is answered. Each side names a connection by a communication ID of its own choosing.
// As in TCP, a connection that has ended stays in time-wait for a while, so that late
// duplicates get the right answer. Most messages have room for private data, which
// belongs to the application.
//
// A GID is the 128-bit address of a port, and on RoCE it is the IP address. A LID is
// the 16-bit address of a port within an InfiniBand subnet. A GUID identifies an adapter.
//
// # Files
//
//	manager.go     the Manager, its limits and the dispatch of messages
//	conn.go        a connection's states
//	active.go      dialing
//	passive.go     listening, accepting and rejecting
//	close.go       disconnection and time-wait
//	sidr.go        service ID resolution
//	retransmit.go  timers and retransmission
//	addr.go        routes, addresses and ports
//
// # Concurrency
//
// A [Manager] is a state machine: it does no I/O, starts no goroutine and is told the
// time. Its owner serialises all calls that concern one Manager, feeds it the datagrams
// that reach queue pair 1, and calls Advance at Deadline, which any call may have
// moved. Callbacks run inside those calls. Config.Send must not call back into the
// Manager, but the other callbacks may.
package cm
