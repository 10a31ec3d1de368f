// Package portmap lets software iWARP meet adapters whose hosts run iwpmd, rdma-core's
// port mapper. Package iwpm describes the protocol.
//
// A [Client] finds the TCP port to which iwpmd has moved an adapter's listener. A
// [Responder] answers for software listeners, whose ports are never moved. Without an
// answer, a dialing adapter's kernel would wait for 10 s.
//
// # Files
//
//   - client.go asks, and answer.go answers on one socket.
//   - responder.go decides which sockets to hold.
//   - sys_*.go set socket options, and find out whether iwpmd needs the port.
//
// # Goroutines and locks
//
// A Responder has a goroutine for each socket, and one that waits for devices. They run
// only while it has listeners. Responder.mu is taken before Responder.listenersMu. The
// sockets' goroutines take only the second, so they can be waited for under the first.
package portmap
