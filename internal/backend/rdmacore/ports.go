package rdmacore

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/sysfs"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// This file finds the port for an address or a path, and explains why there is none.

// ports returns the provider's ports, and the reason if it can use none.
func (p *Provider) ports() ([]sysfs.Port, error) {
	if errBuild != nil {
		return nil, errBuild
	}
	listing, err := host.sysfs.List()
	if err != nil {
		return nil, err
	}
	ports, err := portsOn(listing, p.network)
	if err != nil {
		return nil, err
	}
	return ports, checkAccess()
}

// routesThrough reports whether the route for q seems to begin on one of ports. It is
// for a process that cannot use them, and so may be unable to ask the kernel.
func (p *Provider) routesThrough(ports []sysfs.Port, q verbs.Query) bool {
	if len(ports) == 0 {
		return false
	}
	path, err := netinfo.Route(p, q)
	if err != nil {
		return false
	}
	local, err := localAddrOf(path.Local)
	if err != nil {
		return false
	}
	// Searching the GID tables is too slow for every dial of an ordinary container.
	if foreign, _, _ := netinfo.HasForeignParent(local.iface); foreign {
		at, _ := host.find(context.Background(), local)
		return at.found && at.port.Network == p.network
	}
	beneath, _ := host.sysfs.Beneath(ports, local.iface)
	return len(beneath) > 0
}

// portsOn returns the ports of one interconnect, or the reason that there are none.
func portsOn(listing sysfs.Listing, network string) ([]sysfs.Port, error) {
	matching := slices.DeleteFunc(slices.Clone(listing.Ports), func(port sysfs.Port) bool {
		return port.Network != network
	})
	if len(matching) > 0 {
		return matching, nil
	}
	if err := listing.Err(); err != nil {
		return nil, err
	}
	var others []string
	for _, port := range listing.Ports {
		others = append(others, describeDevice(port))
	}
	for _, s := range listing.Skipped {
		others = append(others, fmt.Sprintf("%s (%s, which is not supported)", s.Device, s.Kind))
	}
	err := fmt.Errorf("%w: this host has no %s port", verbs.ErrHostHasNone, titles[network])
	if len(others) > 0 {
		err = fmt.Errorf("%w, only %s", err, abridge(slices.Compact(others)))
	}
	return nil, err
}

func describeDevice(port sysfs.Port) string {
	return fmt.Sprintf("%s (%s)", port.Device, titles[port.Network])
}

// portOf returns the port and the interface that hold a local address. ports are the provider's.
func (p *Provider) portOf(ctx context.Context, ports []sysfs.Port, addr netip.Addr) (sysfs.Port, string, error) {
	local, err := localAddrOf(addr)
	if err != nil {
		return sysfs.Port{}, "", err
	}
	at, err := host.find(ctx, local)
	switch {
	case err != nil:
		return sysfs.Port{}, "", err
	case !at.found || at.port.Network != p.network:
		return sysfs.Port{}, "", host.unserved(local, at, ports)
	}
	return at.port, local.iface, nil
}

// An unservedError is for a local address that is on none of a provider's ports.
type unservedError struct {
	reason string
	// remedy may be nil. It is slow, and is called only by Error, because most dials move
	// on to another provider without reading the text.
	remedy func() string
}

func (e *unservedError) Unwrap() error { return verbs.ErrNoDevice }

func (e *unservedError) Error() string {
	text := verbs.ErrNoDevice.Error() + ": " + e.reason
	if e.remedy != nil {
		text += "; " + e.remedy()
	}
	return text
}

// unserved returns the error for an address whose place is on none of ports, which are
// those of one provider.
func (l *locator) unserved(local localAddr, at place, ports []sysfs.Port) error {
	addr, iface, network := local.addr, local.iface, ports[0].Network
	remedy := sync.OnceValue(func() string { return l.servedAddrs(network) })
	beneath, _ := l.sysfs.Beneath(ports, iface) // without it the reason is only less exact
	var reason string
	switch {
	case len(beneath) == 0:
		reason = fmt.Sprintf("%v is on interface %s, which has no %s port", addr, iface, titles[network])
	case at.found:
		return &unservedError{reason: fmt.Sprintf("Linux gives %v to %s, not to %s; put only one device on %s",
			addr, describeDevice(at.port), beneath[0].Device, iface)}
	case addr.IsLoopback():
		reason = fmt.Sprintf("Linux puts the loopback address %v on no device", addr)
	case network == RoCE:
		return &unservedError{reason: fmt.Sprintf("%s has no GID for %v; its table may be full, or %s may be down",
			beneath[0].Device, addr, iface)}
	default:
		reason = fmt.Sprintf("Linux does not let %s use %v on %s", beneath[0].Device, addr, iface)
	}
	return &unservedError{reason, remedy}
}

// servedAddrs lists the addresses that would work on an interconnect. It lists the ports
// anew, because it may be called long after the error arose.
func (l *locator) servedAddrs(network string) string {
	const unknown = "use an address of one"
	l.sysfs.Invalidate()
	listing, err := l.sysfs.List()
	if err != nil {
		return unknown
	}
	ports, err := portsOn(listing, network)
	if err != nil {
		return unknown
	}
	devices, err := l.devicesOn(ports, time.Now())
	var served []string
	for _, d := range devices {
		for _, addr := range d.Addrs {
			if !addr.IsLinkLocalUnicast() {
				served = append(served, fmt.Sprintf("%v (%s)", addr, d.Name))
			}
		}
	}
	withoutGID := slices.IndexFunc(ports, func(p sysfs.Port) bool { return p.NoGID })
	switch {
	case err != nil:
		return unknown
	case len(served) > 0:
		return "these addresses have one: " + abridge(served)
	case withoutGID >= 0:
		return noGIDError(ports[withoutGID]).Error()
	}
	return "no " + titles[network] + " port has an address"
}

// noGIDError describes a port that has NoGID.
func noGIDError(port sysfs.Port) error {
	return fmt.Errorf("%s has no GID at all, so RoCE is off there or it is a bond's standby member; "+
		"to turn RoCE on, see devlink's enable_roce", port.Device)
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
		found, _, err = p.portOf(context.Background(), ports, path.Local)
	}
	// A path outlives its device's name.
	renamed := !slices.ContainsFunc(ports, func(port sysfs.Port) bool { return port.Device == path.Device })
	sameDevice := found.Device == path.Device || renamed
	switch {
	case path.Device == "" || errBuild != nil:
	case errors.Is(err, verbs.ErrNoDevice):
		err = fmt.Errorf("%w: %w", verbs.ErrStalePath, err)
	case err == nil && (!sameDevice || found.Num != path.Port):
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
	return p.portOf(context.Background(), ports, addr)
}
