// Package multipath is one byte stream over several paths, in the manner of
// Multipath TCP. docs/multipath.md has the protocol. It returns bare errors, which
// package conn wraps.
//
// # Terms
//
//   - A slot is one of the connection's paths. It lasts as long as the connection.
//   - A subflow is the stream that a slot has now. When it fails, the dialer opens
//     another, which joins the connection by proving that it knows a secret.
//   - A frame is a header and some data, sent on a subflow. Every header carries
//     two acks: received, for the connection's data, and seen, for the bytes of
//     that subflow. The first frees memory, and the second shows that a path works.
//   - A probe is a frame that asks for an ack at once.
//   - A subflow is suspect when an ack is overdue on it. Its unacknowledged data is
//     then retransmitted on another subflow.
//   - A cross-check probes a silent subflow and the others together, to tell a dead
//     path from a paused peer.
//   - A shared path is all the slots, of any connection, that reach one process in one
//     way. It probes their subflows in turn. When it fails they all become suspect, and
//     those that sent no probe for that are untested.
//   - A subflow's transport is the queue pair beneath its stream. It sees single
//     packets, so it can tell a slow path from a dead one.
//
// # Files
//
//   - Opening: dial.go and accept.go. Adding subflows: redial.go, join.go and
//     secret.go. Closing: close.go, and delivery.go for what has reached the peer.
//     gone.go ends a connection whose peer has been killed.
//   - Receiving: read.go, peek.go, receive.go and placement.go.
//   - Sending: write.go, send.go and ping.go. schedule.go chooses the subflow.
//   - Watching subflows: subflow.go, health.go, overdue.go, silence.go, tick.go, meter.go and
//     watch.go. status.go reports on them, and snapshot.go on the connection.
//   - Shared paths: path.go has their table. pathwatch.go probes one and decides when it
//     has failed, and follow.go has the connections act on that. load.go allows for its
//     queues, and turns.go paces its dials.
//   - Blocking: wait.go. Data structures: buffer.go and spans.go.
//   - Formats and constants: frame.go and limits.go.
//
// # Locks
//
// Conn.mu guards a connection with its slots and subflows. Exported methods take
// it, and other methods expect it to be held unless they say otherwise. Methods
// that may release it have MayUnlock in their names. Any state can change
// meanwhile, and any subflow can be lost.
//
// Conn.mu is taken before a stream's lock and before the event queue's. Under it also
// come the process-wide sharedPaths.mu and then sharedPath.mu. Table.mu and the
// process-wide watches.mu are never held together with another lock.
//
// # Goroutines
//
// No goroutine belongs to a subflow. A blocked call polls the subflow on which it
// expects the next frame, and the others are served by their streams' background
// polling. No call blocks in a stream's Read or Write once that stream is a
// subflow, because its path may be dead.
//
// Each shared path has a timer, which runs sharedPath.tick. Each connection has one too,
// which runs Conn.tick and is off while the connection is idle. Abort and the end of a close
// wait for Conn.workers: these accept the first subflow, redial a slot, abort a lost
// subflow, and free the subflows at the end. Package closing has a goroutine for a
// close that goes on in the background. One goroutine calls Config.Notify while
// events are queued, and one for each provider passes on changes in the network.
package multipath
