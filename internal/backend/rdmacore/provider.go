package rdmacore

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/sysfs"
	"github.com/rdmaconn/rdmaconn/internal/base/sealed"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// The interconnects, as Provider.Network names them.
const (
	InfiniBand = sysfs.InfiniBand
	RoCE       = sysfs.RoCE
	IWARP      = sysfs.IWARP
)

// titles are the interconnects' names in error messages.
var titles = map[string]string{InfiniBand: "InfiniBand", RoCE: "RoCE", IWARP: "iWARP"}

// A Fabric knows an InfiniBand subnet better than the kernel does.
type Fabric interface {
	// Paths returns every path between the two ports of route, the preferred
	// one first. route has all but its figures, and an InfiniBand that holds
	// the two GIDs and the partition key. [Provider.KernelPath] is the answer
	// of last resort.
	Paths(ctx context.Context, route provider.Path, class qos.Class) ([]provider.Path, error)
	// Check returns verbs.ErrStalePath if path, whose InfiniBand is not nil, is
	// known to have gone. It is called before each connection.
	Check(ctx context.Context, path provider.Path) error
	// Watch reports changes in the subnet, as verbs.Provider's Watch does.
	Watch(notify func(verbs.Change)) (stop func(), err error)
}

// A Provider is this host's ports of one interconnect.
type Provider struct {
	sealed.Seal
	network string
	fabric  Fabric
}

var _ verbs.DatagramProvider = (*Provider)(nil)

// New returns the provider for InfiniBand, RoCE or IWARP. It touches nothing
// until it is used. fabric is for InfiniBand, and may be nil.
func New(network string, fabric Fabric) *Provider {
	return &Provider{network: network, fabric: fabric}
}

// Network implements provider.Provider.
func (p *Provider) Network() string { return p.network }

// Backend implements provider.Provider.
func (p *Provider) Backend() provider.Backend { return provider.Adapter }

// Traits implements verbs.Provider.
func (p *Provider) Traits() verbs.Traits {
	if p.network == IWARP {
		// siw counts private data in a byte, together with four bytes of MPA's.
		const most = 255 - 4
		return verbs.Traits{MaxConnectData: most, MaxAcceptData: most, MaxRejectData: most}
	}
	return verbs.Traits{MaxConnectData: 56, MaxAcceptData: 196, MaxRejectData: 148}
}

// ports returns the provider's ports, or says what keeps it from having any.
func (p *Provider) ports() ([]sysfs.Port, error) {
	if errBuild != nil {
		return nil, errBuild
	}
	all, err := sysfs.Host.Ports()
	if err != nil {
		return nil, err
	}
	mine := slices.DeleteFunc(slices.Clone(all), func(port sysfs.Port) bool { return port.Network != p.network })
	if len(mine) == 0 {
		var others []string
		for _, port := range all {
			others = append(others, fmt.Sprintf("%s (%s)", port.Device, titles[port.Network]))
		}
		return nil, fmt.Errorf("%w: this host has no %s port, only %s",
			verbs.ErrNoDevice, titles[p.network], abridge(slices.Compact(others)))
	}
	return mine, usable()
}

// Devices implements provider.Provider. A port appears once for each interface
// on it, such as a VLAN or an IPoIB partition.
func (p *Provider) Devices() ([]provider.Device, error) {
	sysfs.Host.Invalidate()
	ports, err := p.ports()
	if err != nil {
		return nil, err
	}
	return devicesOn(ports)
}

func devicesOn(ports []sysfs.Port) ([]provider.Device, error) {
	links, err := netinfo.Devices()
	if err != nil {
		return nil, err
	}
	var devices []provider.Device
	for _, port := range ports {
		base := provider.Device{Name: port.Device, Port: port.Num, Up: sysfs.Host.Active(port)}
		if port.Network == InfiniBand {
			base.Rate = sysfs.Host.Rate(port)
		}
		before := len(devices)
		for _, link := range links {
			if sysfs.Host.Serves(port, link.Interface) {
				d := base
				d.Interface, d.Addrs, d.Up = link.Interface, link.Addrs, d.Up && link.Up
				d.MTU = payloadWithin(port.Network, link.MTU)
				if d.Rate == 0 {
					d.Rate = link.Rate
				}
				devices = append(devices, d)
			}
		}
		if len(devices) == before {
			devices = append(devices, base)
		}
	}
	return devices, nil
}

// payloadWithin returns the largest payload of a packet on a link with an MTU.
func payloadWithin(network string, mtu int) int {
	const (
		roceHeaders  = 96 // what Linux allows for
		iwarpHeaders = 40 + 32 + 2 + 18 + 4
		ipoibHeader  = 4
	)
	switch network {
	case IWARP:
		return max(mtu-iwarpHeaders, 0)
	case RoCE:
		return mad.MTUWithin(mtu - roceHeaders).Bytes()
	}
	return mad.MTUWithin(mtu + ipoibHeader).Bytes()
}

// locate returns the port and the interface that hold a local address.
func (p *Provider) locate(ports []sysfs.Port, addr netip.Addr) (sysfs.Port, string, error) {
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

// An unservedError is an address with no device behind it. Finding the addresses
// that have one is left until someone asks, since most dials just move on.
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

func abridge(items []string) string {
	const most = 8
	if len(items) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(items[:most], ", "), len(items)-most)
	}
	return strings.Join(items, ", ")
}

// place puts a path of the IP network on the port that holds its source address.
func (p *Provider) place(ports []sysfs.Port, path provider.Path) (provider.Path, error) {
	port, iface, err := p.locate(ports, path.Local)
	if err != nil {
		return provider.Path{}, err
	}
	path.Device, path.Port, path.Interface = port.Device, port.Num, iface
	if path.MTU.Known() {
		path.MTU.Value = payloadWithin(p.network, path.MTU.Value)
	}
	if p.network == InfiniBand {
		path.Ethernet = nil
	} else {
		path.Ethernet.FlowLabels = p.network == RoCE
	}
	return path, nil
}

// Route implements verbs.Provider. On InfiniBand it leaves the choice among the
// subnet's paths to the kernel, when the path is dialed.
func (p *Provider) Route(_ context.Context, q verbs.Query) (provider.Path, error) {
	ports, err := p.ports()
	if err != nil {
		return provider.Path{}, err
	}
	path, err := netinfo.Route(p, q)
	if err != nil {
		return provider.Path{}, err
	}
	return p.place(ports, path)
}

// Paths implements verbs.Provider.
func (p *Provider) Paths(ctx context.Context, q verbs.Query) ([]provider.Path, error) {
	ports, err := p.ports()
	if err != nil {
		return nil, err
	}
	routes, err := netinfo.Paths(p, q)
	if err != nil {
		return nil, err
	}
	var paths []provider.Path
	var errs []error
	for _, route := range routes {
		route, err := p.place(ports, route)
		found := []provider.Path{route}
		if err == nil && p.network == InfiniBand {
			found, err = p.subnetPaths(ctx, route, q.Class)
		}
		if err != nil {
			errs = append(errs, err)
			continue
		}
		paths = append(paths, found...)
	}
	if len(paths) == 0 {
		return nil, errors.Join(errs...)
	}
	return paths, nil
}

// subnetPaths expands a route over IPoIB into the subnet's paths.
func (p *Provider) subnetPaths(ctx context.Context, route provider.Path, class qos.Class) ([]provider.Path, error) {
	route.MTU, route.Bandwidth = qos.Figure[int]{}, qos.Figure[qos.Rate]{}
	if p.fabric == nil {
		path, err := p.KernelPath(ctx, route, class)
		return []provider.Path{path}, err
	}
	route, err := p.ResolveGIDs(ctx, route)
	if err != nil {
		return nil, err
	}
	return p.fabric.Paths(ctx, route, class)
}

// origin returns the port on which a path begins, if that is still so.
func (p *Provider) origin(path provider.Path) (sysfs.Port, error) {
	ports, err := p.ports()
	var found sysfs.Port
	if err == nil {
		found, _, err = p.locate(ports, path.Local)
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

// binding returns the port and the interface for a listener's address.
func (p *Provider) binding(addr netip.Addr) (sysfs.Port, string, error) {
	ports, err := p.ports()
	if err != nil {
		return sysfs.Port{}, "", err
	}
	if !addr.IsValid() || addr.IsUnspecified() {
		return sysfs.Port{}, "", fmt.Errorf("%w: a device listens on one of its own addresses, not on %v", verbs.ErrNoDevice, addr)
	}
	return p.locate(ports, addr)
}

var errNoDatagrams = fmt.Errorf("iWARP has no datagrams: %w", errors.ErrUnsupported)
