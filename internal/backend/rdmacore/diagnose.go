package rdmacore

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/sysfs"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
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
	// Unsupported has a finding for each device that is of a kind that cannot be used.
	Unsupported []Finding
	// Err says why Ports may be incomplete. It is nil on a host that has no device.
	Err error
	// NoSysfs says that devices could not be looked for, because /sys is not mounted.
	NoSysfs error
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
	// NodeGUID is zero on a virtual function that has not been given one.
	NodeGUID uint64
	// Err says why the port can carry no address at all, if that is so.
	Err error
}

// Diagnose examines the host. It loads the libraries, but opens no device.
func Diagnose() Diagnosis {
	d := Diagnosis{Build: errBuild}
	host.invalidate()
	listing, err := host.sysfs.List()
	if err == nil {
		err = d.inspectPorts(host, listing)
	}
	switch {
	case errors.Is(err, sysfs.ErrNotMounted):
		d.NoSysfs = err
	case !errors.Is(err, verbs.ErrNoDevice):
		d.Err = verbs.ExplainShortage(err)
	}
	d.inspectAccess(listing.Ports)
	return d
}

// inspectPorts fills in Ports and Unsupported. It returns what could not be read.
func (d *Diagnosis) inspectPorts(l *locator, listing sysfs.Listing) error {
	for _, s := range listing.Skipped {
		if s.Err == nil {
			err := fmt.Errorf("%s is not InfiniBand, RoCE or iWARP, and has no connection manager; "+
				"use another adapter, or software iWARP", s.Kind)
			d.Unsupported = append(d.Unsupported, Finding{Name: s.Device, Err: err})
		}
	}
	devices, devicesErr := l.devicesOn(listing.Ports, time.Now().Add(gidPatience))
	errs := []error{listing.Err(), devicesErr}
	for _, p := range listing.Ports {
		gids, err := l.sysfs.GIDs(p)
		errs = append(errs, err)
		status := PortStatus{Network: p.Network, GIDs: gids, NodeGUID: p.NodeGUID}
		if p.NoGID && len(gids) == 0 {
			status.Err = noGIDError(p)
		}
		for _, device := range devices {
			if device.Name == p.Device && device.Port == p.Num {
				status.Device = device
				d.Ports = append(d.Ports, status)
			}
		}
	}
	return cmp.Or(errs...)
}
