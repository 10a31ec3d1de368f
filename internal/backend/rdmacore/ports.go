package rdmacore

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/sysfs"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// This file finds the port for an address or a path, and explains why there is none.

// ports returns the provider's ports, or the reason that it can use none.
func (p *Provider) ports() ([]sysfs.Port, error) {
	if errBuild != nil {
		return nil, errBuild
	}
	all, err := sysfs.Host.Ports()
	if err != nil {
		return nil, err
	}
	matching := slices.DeleteFunc(slices.Clone(all), func(port sysfs.Port) bool { return port.Network != p.network })
	if len(matching) == 0 {
		var others []string
		for _, port := range all {
			others = append(others, fmt.Sprintf("%s (%s)", port.Device, titles[port.Network]))
		}
		return nil, fmt.Errorf("%w: this host has no %s port, only %s",
			verbs.ErrNoDevice, titles[p.network], abridge(slices.Compact(others)))
	}
	return matching, checkAccess()
}

// portOf returns the port and the interface that hold a local address.
func (p *Provider) portOf(ports []sysfs.Port, addr netip.Addr) (sysfs.Port, string, error) {
	iface, err := netinfo.InterfaceOf(addr)
	if err != nil {
		return sysfs.Port{}, "", err
	}
	found, ok := sysfs.Host.Find(ports, iface)
	if !ok {
		return sysfs.Port{}, "", &unservedError{network: p.network, addr: addr, iface: iface, ports: ports}
	}
	return found, iface, nil
}

// An unservedError is for a local address that is on no RDMA port. The addresses
// that are on one are looked up only when Error is called, because most dials
// move on to another provider without reading the text.
type unservedError struct {
	network, iface string
	addr           netip.Addr
	ports          []sysfs.Port
}

func (e *unservedError) Unwrap() error { return verbs.ErrNoDevice }

func (e *unservedError) Error() string {
	devices, _ := devicesOn(e.ports)
	var served []string
	for _, d := range devices {
		for _, addr := range d.Addrs {
			if !addr.IsLinkLocalUnicast() {
				served = append(served, fmt.Sprintf("%v (%s)", addr, d.Name))
			}
		}
	}
	remedy := "no " + titles[e.network] + " port has an address"
	if len(served) > 0 {
		remedy = "these addresses have one: " + abridge(served)
	}
	return fmt.Sprintf("%v: %v is on interface %s, which has no %s port; %s",
		verbs.ErrNoDevice, e.addr, e.iface, titles[e.network], remedy)
}

// abridge joins items with commas, and leaves out all but the first few.
func abridge(items []string) string {
	const limit = 8
	if len(items) > limit {
		return fmt.Sprintf("%s and %d more", strings.Join(items[:limit], ", "), len(items)-limit)
	}
	return strings.Join(items, ", ")
}

// sourcePort returns the port on which a path begins. If the path names a port that
// no longer holds its source address, the error is ErrStalePath.
func (p *Provider) sourcePort(path provider.Path) (sysfs.Port, error) {
	ports, err := p.ports()
	var found sysfs.Port
	if err == nil {
		found, _, err = p.portOf(ports, path.Local)
	}
	switch {
	case path.Device == "" || errBuild != nil:
	case errors.Is(err, verbs.ErrNoDevice):
		err = fmt.Errorf("%w: %w", verbs.ErrStalePath, err)
	case err == nil && (found.Device != path.Device || found.Num != path.Port):
		err = fmt.Errorf("%w: %v is now on port %d of %s", verbs.ErrStalePath, path.Local, found.Num, found.Device)
	}
	return found, err
}

// listenPort returns the port and the interface for a listener's address.
func (p *Provider) listenPort(addr netip.Addr) (sysfs.Port, string, error) {
	ports, err := p.ports()
	if err != nil {
		return sysfs.Port{}, "", err
	}
	if !addr.IsValid() || addr.IsUnspecified() {
		return sysfs.Port{}, "", fmt.Errorf("%w: a device listens on one of its own addresses, not on %v",
			verbs.ErrNoDevice, addr)
	}
	return p.portOf(ports, addr)
}
