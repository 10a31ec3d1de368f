package rdmacore

import (
	"net/netip"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/sysfs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A Diagnosis is what this process can learn about its access to adapters.
type Diagnosis struct {
	// Build says why this build does not support adapters, and is nil if it does.
	// Without that support, Libraries, Nodes and the memory figures are empty.
	Build error
	// Libraries has a finding for each shared library, and Nodes one for each
	// file under /dev/infiniband that the devices need.
	Libraries, Nodes []Finding
	// MemoryLimit is how many bytes the process may lock, or zero if there is no
	// limit. MemoryUsed is how many it has locked.
	MemoryLimit, MemoryUsed int64
	// Ports are those that the kernel has, whether or not they can be used.
	Ports []PortStatus
}

// A Finding names something that adapters need. Err says what is wrong with it,
// and is nil if nothing is.
type Finding struct {
	Name string
	Err  error
}

// A PortStatus describes a port and one of the interfaces on it.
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
	d.inspectAccess()
	return d
}
