package rdmacore

import (
	"net/netip"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/sysfs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A Diagnosis is what this process can learn about its access to adapters.
type Diagnosis struct {
	// Build says why this build has no adapters, and is nil if it has. Without
	// them, Libraries, Nodes and the memory figures are empty.
	Build error
	// Libraries has a finding for each shared library, and Nodes one for each
	// file under /dev/infiniband that the devices need.
	Libraries, Nodes []Finding
	// MemoryLimit is how many bytes the process may lock, or zero if nothing
	// limits that, and MemoryUsed how many it has.
	MemoryLimit, MemoryUsed int64
	// Ports are those that the kernel has, whether or not they can be used.
	Ports []PortStatus
}

// A Finding is something that adapters need, and what is wrong with it, or nil.
type Finding struct {
	Name string
	Err  error
}

// A PortStatus is a port, once for each interface on it.
type PortStatus struct {
	provider.Device
	// Network is InfiniBand, RoCE or IWARP.
	Network string
	// GIDs are the distinct entries of the port's table.
	GIDs []netip.Addr
}

// Diagnose examines the host. It loads the libraries, but opens no device.
func Diagnose() Diagnosis {
	d := Diagnosis{Build: errBuild}
	sysfs.Host.Invalidate()
	ports, _ := sysfs.Host.Ports()
	for i, p := range ports {
		devices, _ := devicesOn(ports[i : i+1])
		gids := sysfs.Host.GIDs(p)
		for _, device := range devices {
			d.Ports = append(d.Ports, PortStatus{Device: device, Network: p.Network, GIDs: gids})
		}
	}
	d.inspect()
	return d
}
