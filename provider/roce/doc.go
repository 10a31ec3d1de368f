// Package roce provides RDMA over Converged Ethernet: through the system's
// adapters, or as RoCEv2 in pure Go over UDP, which needs neither an adapter nor
// privileges and can talk to hosts that have RoCE adapters.
//
// Package conn uses both for the networks "roce" and "rdma". A program imports
// this package to choose one, or to configure it: [Adapters] and [Software] return
// the two providers, which are safe for concurrent use.
package roce
