// Package udplink carries RoCEv2 over ordinary UDP sockets, as a softib.Network.
//
// It works only on Linux. RoCE's checksum, the ICRC, covers the IP header, and no other
// system lets a socket predict the header that the kernel will write.
//
// # Files
//
//	network.go        the Network, and the choice of a loopback source address
//	port_linux.go     opening and closing a port
//	adapter_linux.go  RoCE adapters that take an address's packets
//	socket_linux.go   a port's sockets
//	route_linux.go    routes and their MTUs
//	send_linux.go     sending, with segmentation offload (UDP_SEGMENT)
//	lease_linux.go    leases on IPv6 flow labels
//	diagnose_linux.go the causes of errors, and of silence
//	receive_linux.go  receiving, with coalescing (UDP_GRO)
//	watch_linux.go    waiting for packets, and not waking for them during a spin
//	icmp_linux.go     ICMP errors
//	group_linux.go    receiving through several sockets
//	mmsg_linux.go     the system calls that send and receive batches
//	timer_linux.go    a port's timer
//
// # Locks and goroutines
//
// Each port has one mutex, port.mu, which guards its sockets and its state for sending.
// Receiving needs no lock, because calls to Receive do not overlap. The only goroutine
// is the one that serves a port's timer.
package udplink
