// Package sa is a client of InfiniBand's subnet administrator (SA). It finds
// the paths between two ports, traces their routes, and follows the subnet's
// changes.
//
// One SA serves a whole subnet, so the client asks for single records where it
// can, shares and caches the answers, and backs off when the SA is slow.
//
// # Terms
//
//   - A MAD (management datagram) is one packet to or from the SA. RMPP is the
//     protocol that carries a long answer in several MADs, called segments.
//   - A GID is a port's global address. A LID is its address within the subnet, by
//     which switches forward. A port has 2^LMC LIDs, each with its own route.
//   - A trap is an event, such as a link going down. The SA sends it in a Report
//     to the ports that have subscribed.
//   - A sweep is the subnet manager's scan of the subnet, after which it reroutes.
//
// # Files
//
//   - sa.go has the Client and its limits, and transport.go its way to the SA.
//   - paths.go lists paths, and trace.go follows their routes through the switches.
//     ports.go finds the GIDs of ports that are given by LID.
//   - query.go asks for records through the cache in cache.go. exchange.go sends
//     and retransmits the requests, and rmpp.go reassembles the answers. breaker.go
//     decides when to stop asking for a kind of record.
//   - subscribe.go subscribes to traps, and watch.go acts on them.
//   - stale.go remembers enough to tell that a listed path has gone.
//
// # Goroutines
//
// A Client has three goroutines until it is closed: [Client.receiveLoop],
// [Client.subscribeLoop] and [Client.settleLoop]. Each pending request has one more,
// and so does each Recheck that asks again. Close waits for them all.
//
// # Locks
//
// Client.notifyMu guards the watchers, and is held while they are called. Client.mu
// guards everything else. A watcher may call Check, so notifyMu is taken first.
// mu is not held while the transport sends.
package sa
