// Package simfabric is an RDMA network inside the process, with faults on
// demand, for testing how a program copes with them.
//
// A [Fabric] has hosts, whose devices have ports, which links join to switches.
// It is either Ethernet, which carries RoCE, or an InfiniBand subnet. [Pair]
// builds the usual one. Give a host's [Host.Providers] to a conn.Dialer or a
// conn.ListenConfig, and then cut, impair or remove whatever lies between the two.
//
// The hosts run the transport and connection manager of software RoCE. A fabric
// needs no privileges and opens no socket. It works in real time, and in virtual
// time if it is made inside a [testing/synctest] bubble.
//
// All methods are safe for concurrent use. They panic on arguments that describe
// no possible network, such as a loss above 1.
//
// # Terms
//
// A link or a switch that is cut drops packets silently. One that is down is
// noticed at once, as a pulled cable is. A rail is a separate network that joins
// the same hosts. A queue pair is a device's state for one connection or for one
// datagram socket. The connection manager opens and closes connections.
//
// On InfiniBand, switches forward packets by LID, a 16-bit port address. Hosts ask
// the subnet administrator (SA) for the paths to a peer, and it sends them a trap,
// which is a notification, when the subnet changes. A service level is the
// priority class in a packet's header.
package simfabric

// Locks
//
// Fabric.mu guards the fabric and all its hosts, devices, ports, sockets, links,
// switches and packets. Unexported methods expect the caller to hold it, unless
// they take it themselves. It is released while a filter runs, so send and every
// function that leads to it may release the lock. Callbacks into the hosts are
// queued with afterUnlock, and Fabric.change runs them once the lock is released.
//
// filter.mu keeps calls of a filter from overlapping, and stack.mu is held while a
// host's watchers are called. Neither is taken while Fabric.mu is held.
//
// Goroutines
//
// Packets are moved by the goroutine that sends, and by one timer for each fabric.
// Each host's softib provider has goroutines, which Host.Restart or Fabric.Close
// ends. So has each InfiniBand port's SA client, which Fabric.Close ends.
