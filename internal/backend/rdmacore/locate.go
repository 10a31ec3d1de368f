package rdmacore

import (
	"context"
	"errors"
	"math"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/sysfs"
	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/base/cache"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// This file finds the port that carries a local address. The kernel is asked, because
// its choice depends on what sysfs does not show: which member of a bond is in use,
// the parent of an interface in a container, and the order in which devices appeared.

const (
	// placeMaxAge lets a burst of dials share one answer.
	placeMaxAge = 100 * time.Millisecond
	// gidPatience is how long a new address is given to reach a RoCE port's GID table,
	// which the kernel updates a moment after the interface.
	gidPatience = 200 * time.Millisecond
)

// A kernelPort is a port as the connection manager names it.
type kernelPort struct {
	nodeGUID uint64
	num      int
}

// A localAddr is an address, with the interface that holds it.
type localAddr struct {
	addr  netip.Addr
	iface string
}

// localAddrOf returns addr with its interface. If the host lacks it, the error is ErrNoDevice.
func localAddrOf(addr netip.Addr) (localAddr, error) {
	iface, err := netinfo.InterfaceOf(addr)
	if addr.Zone() != "" { // it may be the interface's index
		addr = addr.WithZone(iface)
	}
	return localAddr{addr, iface}, err
}

// A place is the port that carries an address, if found is set.
type place struct {
	port  sysfs.Port
	found bool
}

// A locator finds the places of addresses. It is safe for concurrent use.
type locator struct {
	sysfs *sysfs.Inventory
	// ask returns the kernel's choice, or ENODEV if no port carries the address.
	ask func(netip.Addr) (kernelPort, error)
	// links lists the network interfaces.
	links func() ([]provider.Device, error)

	places cache.Cache[localAddr, place]
	// overdue holds the addresses whose GID was waited for in vain. They are not waited for again.
	overdue cache.Cache[localAddr, struct{}]
}

// host is the locator of this host.
var host = &locator{sysfs: sysfs.Host, ask: askKernelForPort, links: netinfo.Devices}

// invalidate forgets what is known of ports and addresses.
func (l *locator) invalidate() {
	l.sysfs.Invalidate()
	l.places.Clear()
}

// find returns the place of a. An error means that it could not be found out.
func (l *locator) find(ctx context.Context, a localAddr) (place, error) {
	return l.places.Load(ctx, a, placeMaxAge, func() (place, error) {
		return l.findBy(a, time.Now().Add(gidPatience))
	})
}

// findBy is find without the cache. It waits for a new address's GID until deadline.
func (l *locator) findBy(a localAddr, deadline time.Time) (place, error) {
	var delay time.Duration
	for {
		p, err := l.look(a)
		if p.found {
			l.overdue.Delete(a)
		}
		if p.found || err != nil {
			return p, err
		}
		if _, overdue := l.overdue.Get(a, math.MaxInt64); overdue {
			return p, nil
		}
		if expected, err := l.expectsGID(a); !expected {
			return p, err
		}
		if !time.Now().Before(deadline) {
			l.overdue.Put(a, struct{}{})
			return p, nil
		}
		delay = backoff.Next(delay, time.Millisecond, gidPatience/8)
		time.Sleep(delay)
	}
}

// expectsGID reports whether a is on an interface of a RoCE port that works.
func (l *locator) expectsGID(a localAddr) (bool, error) {
	if a.addr.IsLoopback() {
		return false, nil
	}
	ports, err := l.sysfs.Ports()
	if err != nil {
		return false, err
	}
	ports, err = l.sysfs.Beneath(ports, a.iface)
	if verbs.DescriptorShortage(err) != nil {
		return false, err
	}
	// After any other error the kernel's answer stands.
	return slices.ContainsFunc(ports, func(p sysfs.Port) bool { return p.Network == RoCE }), nil
}

// look finds the place of a, without waiting.
func (l *locator) look(a localAddr) (place, error) {
	if a.addr.IsLoopback() { // the connection manager takes it for a wildcard
		return place{}, nil
	}
	chosen, err := l.ask(a.addr)
	switch {
	case errors.Is(err, syscall.ENODEV):
		return place{}, nil
	case verbs.DescriptorShortage(err) != nil:
		return place{}, err
	case err != nil: // binding or dialing will report the cause, if it matters
		return l.infer(a)
	}
	ports, err := l.portsNamed(chosen)
	switch {
	case err != nil:
		return place{}, err
	case len(ports) == 0:
		return l.infer(a)
	case len(ports) == 1:
		return place{ports[0], true}, nil
	}
	// Devices can share a GUID that was made from a MAC address, or have none.
	port, ok, err := l.sysfs.Find(ports, a.iface, a.addr)
	if !ok {
		port = ports[0]
	}
	return place{port, err == nil}, err
}

// portsNamed returns the ports that the kernel could mean.
func (l *locator) portsNamed(chosen kernelPort) ([]sysfs.Port, error) {
	matching := func() ([]sysfs.Port, error) {
		ports, err := l.sysfs.Ports()
		return slices.DeleteFunc(slices.Clone(ports), func(p sysfs.Port) bool {
			return p.NodeGUID != chosen.nodeGUID || p.Num != chosen.num
		}), err
	}
	if ports, _ := matching(); len(ports) > 0 {
		return ports, nil
	}
	l.sysfs.Invalidate() // the device may be newer than the listing
	return matching()
}

// infer finds the place of a from sysfs alone.
func (l *locator) infer(a localAddr) (place, error) {
	listing, err := l.sysfs.List()
	if err != nil {
		return place{}, err
	}
	ports := listing.Ports
	if a.addr.IsLinkLocalUnicast() {
		// Each of a host's many interfaces has one, and searching every table is slow.
		ports, err = l.sysfs.Beneath(ports, a.iface)
		if err != nil {
			return place{}, err
		}
	}
	port, ok, err := l.sysfs.Find(ports, a.iface, a.addr)
	if !ok && err == nil {
		err = listing.Err()
	}
	return place{port, ok}, err
}
