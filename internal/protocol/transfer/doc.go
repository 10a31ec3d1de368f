// Package transfer is the engine behind the public package of that name, which documents what
// each call promises. docs/wire.md has the formats. It returns bare errors.
//
// # Terms
//
//   - The owner has lent ranges of a pool, by a lease. The initiator has the lease's ticket,
//     and does the one-sided work. A Node can be both.
//   - A session is one initiator's connection to one owner: a control stream, and a rail on each
//     of that stream's paths. The initiator's end is a peer, and the owner's a session.
//   - A rail is a queue pair that carries only RDMA Writes and Reads. A slot is the place of a
//     path's rail, and outlasts it.
//   - The initiator opens a lease by showing its secret. It then has a grant, for which the owner
//     keeps a hold, until the initiator releases it.
//   - A slice is the part of a transfer that is posted to a rail at once. A span is a part that
//     is on no rail.
//   - To fence a rail is to have the owner close its end. Nothing that was sent on it can land
//     after that, however long the network has kept it.
//
// The control stream delivers each message once and in order, whichever paths fail. It also
// decides when a path has failed, and dials it again. The rails follow it.
//
// # Files
//
//   - node.go opens and closes a node. limits.go has the constants, and errors.go the errors.
//   - Formats: ticket.go and wire.go. control.go reads and writes the control stream.
//   - Memory: pool.go, and memory*.go for what a pool is made of. devices.go follows the adapters,
//     and registration.go registers a pool on one. railqp.go makes a rail's queue pair, at either end.
//   - The owner: lease.go, revoke.go, session.go, and accept.go for its rails.
//   - The initiator: transfer.go takes a transfer to its outcome. peer.go connects to an owner,
//     and grant.go opens leases. rail.go dials a rail and posts to it, schedule.go chooses what
//     to post by the figures of meter.go, and fence.go gives a rail up. status.go reports on the rails.
//
// # Locks
//
// Node.mu guards the table of peers, and is taken before peer.mu, which guards one peer with its
// rails, grants and transfers. owner.mu guards all leases and sessions. It is never held together
// with those two. Under them come a queue pair's locks, a pool's, and an outbox's. No queue pair is
// posted to, waited on or closed under any of them.
//
// devices.changeMu is held while memory is registered or deregistered, which can take seconds.
// Only devices.mu and Pool.mu are taken under it.
//
// # Goroutines
//
// A node has one that accepts sessions, and one that follows adapters. Each end of a session has
// one that reads the control stream, one that writes it, and one for each rail. A peer also has a
// timer, and now and then a goroutine that lists its paths again. Node.Close waits for them all.
package transfer
