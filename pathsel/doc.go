// Package pathsel lists the paths to a peer, measures them, and chooses among them.
//
// Two hosts with several ports, or with several routes through the switches between
// them, have more than one path. This package chooses by requirements, such as
// bandwidth or surviving the failure of a switch, that mean the same on InfiniBand,
// RoCE and iWARP.
//
// Most programs state what they need, and give [Require] to a conn.Dialer. To look
// at the paths first, call [Enumerate], then [Select] or [Rank], and give the result
// to [Use]. [Watch] follows the paths as they change. A [Config] says where to look
// for paths, and supplies facts that cannot be discovered.
package pathsel

// Files:
//
//   - config.go, enumerate.go and measure.go list and probe paths, and watch.go
//     repeats that. ends.go adds what each path depends on at its two hosts, and
//     together.go measures a chosen set at once.
//   - select.go ranks and chooses. It uses domains.go for failure domains, pair.go (with
//     index.go and bitset.go) for the best two paths, and stripe.go for larger sets.
//     explain.go and remedy.go say why nothing fits. None of these does any I/O.
//   - capacity.go computes what flows through a set, over the links that network.go
//     numbers, as a linear program that simplex.go solves. search.go looks for a set that
//     has a bandwidth, with the help of bounds.go and exchange.go.
//   - source.go connects both halves to conn.Dialer.
//
// Locks: requireSource.mu guards finding or adding a peer, and peer.listing is held
// for the whole of a listing. Neither is taken with the other held.
//
// Goroutines: a listing queries providers and probes paths concurrently, and waits
// for those goroutines before it returns. Watch runs in its caller's goroutine.
