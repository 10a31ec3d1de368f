package ib

import (
	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore"
	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/umad"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/provider"
)

var adapters, subnets = newAdapters()

// newAdapters returns a provider and its fabric, each of which calls the other.
func newAdapters() (*rdmacore.Provider, *fabric) {
	f := new(fabric)
	p := rdmacore.New(rdmacore.InfiniBand, f)
	f.system = system{
		devices:    p.Devices,
		kernelPath: p.KernelPath,
		watchLinks: netinfo.Watch,
		open:       openUmad,
		stat:       umad.Stat,
	}
	return p, f
}

// Adapters returns the provider for the InfiniBand ports of this host's RDMA
// devices, the same one on every call. It needs Linux, rdma-core, and a build
// with cgo or the tag rdmadevice; its errors say which of them is missing.
//
// It lists paths by asking the subnet administrator, which takes access to
// /dev/infiniband/umad*. Without that it lists the kernel's one path, with a note.
func Adapters() provider.Provider { return adapters }

// CloseIdle closes the sessions with subnet administrators that nothing is using
// or watching. That ends their goroutines and their subscriptions to traps, the
// subnet's notices of change. A session otherwise closes after five idle minutes.
// It is opened again when it is needed.
func CloseIdle() { subnets.closeUnused() }
