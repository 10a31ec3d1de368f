// Package transfer moves blocks of memory between processes by one-sided RDMA, over every path
// that joins them. The owner of the memory can take it back at any time, even from a dead peer.
//
// Each process has a [Node], and registers its memory once, as a [Pool]. The owner of a pool
// lends ranges of it by a [Lease], and sends that lease's [Ticket] to a peer by any means, such
// as an HTTP header. The peer calls [Pool.Write] or [Pool.Read] on a pool of its own, with the
// ticket and a list of blocks. Each such call is one transfer. Nodes connect and reconnect by
// themselves.
//
// A rail is a connection along one path between two nodes. A transfer is spread over all rails,
// and carries on for as long as one of them works.
//
// # Outcomes
//
// Once Write or Read has returned, it never touches the local pool again.
//
//   - If it returned nil, every block has arrived, and the owner has one [Notice] of it.
//   - If its error does not match [ErrUnsettled], some blocks may have arrived, but nothing
//     more will. The owner has no notice.
//   - If its error matches ErrUnsettled, the owner could not be told to stop the transfer.
//     More may land in the lease until the owner revokes it.
//
// Once [Lease.Revoke] has returned, no peer reads or changes the lease's ranges, whatever has
// become of that peer.
//
// Errors are of type [*net.OpError], except those of [ParseTicket]. Besides this package's, they
// match those of package conn.
package transfer
