// Package ib provides InfiniBand, through the ports of this host's adapters.
//
// A peer is named by the IP address of its IPoIB (IP over InfiniBand) interface.
// The paths to it come from the subnet administrator (SA), the service that knows
// the subnet's routes. InfiniBand has no software back end; package simfabric
// simulates a subnet for tests.
package ib

// Files: adapters.go is the public API, fabric.go lists and checks paths, ports.go lists
// those to a LID or a GID, and session.go keeps one SA client for each local port.
//
// Locks: sessions.openMu is held while a session is opened or closed. It is taken before
// sessions.mu, which guards the sessions and is never held across a slow call.
// sessions.notifyMu guards the watchers, and is held while they are called. Closing a
// session may wait for such a call, so openMu is never taken with notifyMu held.
//
// Goroutines: maintenanceLoop runs while there is a session or a watcher. Each
// session's SA client has goroutines of its own. Each query for the kernel's path has
// one, and so does each opening of a session and each reading of a port's state.
