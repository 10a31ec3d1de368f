// Package liveness decides when a silent peer is lost. The connections that share a
// path to a peer also share their evidence of it, because congestion can starve one
// of them for a long time while the others are served.
//
// With a limit T, a connection ends when either of these holds:
//
//   - The peer has not been heard for T on any connection of the path.
//   - The connection itself has made no progress for [StallLimit] of T.
//
// Time during which this process did not run counts towards neither.
//
// A Watch has no timer and sends nothing. A back end gives each connection a
// [Watch], joins it to a path in its [Table], and calls [Watch.Check] from a timer of
// its own. The back end's key says which connections share a path. So that the cost of
// idle connections grows with peers, only one of a path's need keep its timer: see
// [Watch.Duty].
//
// # Files
//
//   - watch.go has the rules for one connection.
//   - path.go has the table, and what the connections of a path share.
//   - handshake.go gives handshakes more time while their host is heard in congestion.
//   - confirm.go does the same while other handshakes from that host are being confirmed.
//
// # Locks
//
// The owner of a Watch serialises the calls to it. Under the owner's lock come
// Table.mu and then path.mu.
//
// # Goroutines
//
// Each call of [Member.Wake] has a short-lived one.
package liveness
