package iwarp

import (
	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore"
	"github.com/rdmaconn/rdmaconn/provider"
)

var adapters = rdmacore.New(rdmacore.IWARP, nil)

// Adapters returns the provider for the iWARP ports of this host's RDMA
// devices, the same one on every call. It needs Linux, rdma-core, and a build
// with cgo or the tag rdmadevice; its errors say which of them is missing.
func Adapters() provider.Provider { return adapters }
