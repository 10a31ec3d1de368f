// Package verbs is the contract between the back ends and everything above them:
// how to find a path, open a queue pair on it, register memory, and post and poll
// work. Package conformance checks a back end against it.
//
// "Verbs" is RDMA's name for its programming interface. A queue pair ([QP]) is one
// end of a connection, with a send queue and a receive queue. Its owner posts work
// requests to them, and polls for a completion when a request has finished. The
// memory that a request names must be registered in the queue pair's protection
// domain ([Domain]), which gives it a key. A Send fills the next buffer that the
// peer has posted to its receive queue. An RDMA Write or Read names the peer's
// memory by address and key, and the peer's program takes no part.
package verbs
