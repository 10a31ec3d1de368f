// Package provider describes an interconnect as programs see it: its devices, and
// the paths that lead through them to a peer. An interconnect is a kind of RDMA
// network: InfiniBand, RoCE (RDMA over UDP) or iWARP (RDMA over TCP). On one host,
// shared memory takes its place.
//
// Packages ib, roce, iwarp, shm and simfabric return the providers. Most programs need
// none of them, since package conn uses the system's unless it is given others.
//
// This package holds only types, including the errors that all providers share. It
// has no locks or goroutines.
package provider

import (
	"net/netip"

	"github.com/rdmaconn/rdmaconn/internal/base/sealed"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A Provider is one interconnect together with one back end, such as RoCE in software.
// Only this module implements it. Providers are comparable and safe for concurrent use.
type Provider interface {
	// Network returns "ib", "roce", "iwarp" or "shm", or "tcp" for a plain connection.
	Network() string
	// Backend says what implements the protocol.
	Backend() Backend
	// Devices lists the ports that the provider can use now. If there are
	// none, the error says what is missing.
	Devices() ([]Device, error)

	sealed.Interface
}

// A Backend says what implements a provider's protocol.
type Backend string

// The back ends.
const (
	Adapter   Backend = "adapter"   // an RDMA device in the kernel, used through rdma-core
	Software  Backend = "software"  // this library, over ordinary sockets or shared memory
	Simulated Backend = "simulated" // this library, over an in-process fabric
	Kernel    Backend = "kernel"    // the system's TCP, on a connection that uses no RDMA
)

// A Device is one port of an RDMA device or, for a software back end, a network
// interface.
type Device struct {
	// Name is the RDMA device's name, such as "mlx5_0", or the interface's.
	Name string
	// Port is the port's number on the device, from 1.
	Port int
	// Interface is the network interface that holds the port's addresses.
	Interface string
	// Addrs are the IP addresses that the port serves.
	Addrs []netip.Addr
	// Up reports whether the port can carry traffic.
	Up bool
	// MTU is the largest payload of one packet, in bytes.
	MTU int
	// Rate is the link's speed, or zero if that is unknown.
	Rate qos.Rate
	// NUMANode is the node that the adapter is attached to.
	NUMANode qos.NUMANode
}
