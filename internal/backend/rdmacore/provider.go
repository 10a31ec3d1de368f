package rdmacore

import (
	"context"
	"errors"
	"fmt"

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

// A Fabric has more information about an InfiniBand subnet than the kernel gives.
type Fabric interface {
	// Paths returns every path between the two ports of route, the preferred
	// one first. route is complete except for its figures, and its InfiniBand
	// holds the two GIDs and the partition key. An implementation can fall back
	// to [Provider.KernelPath].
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

// New returns the provider for InfiniBand, RoCE or IWARP. It loads and opens
// nothing until it is used. fabric is for InfiniBand, and may be nil.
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
		return verbs.Traits{
			MaxConnectData: maxIWARPPrivateData,
			MaxAcceptData:  maxIWARPPrivateData,
			MaxRejectData:  maxIWARPPrivateData,
		}
	}
	return verbs.Traits{HostRefuses: true, MaxConnectData: 56, MaxAcceptData: 196, MaxRejectData: 148}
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

// devicesOn returns an entry for each interface on each port, and one for a port
// that has no interface.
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
				d.Interface, d.Addrs = link.Interface, link.Addrs
				d.Up = d.Up && link.Up
				d.MTU = maxPayload(port.Network, link.MTU)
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

// maxPayload returns the largest payload of a packet on a link with the given MTU.
func maxPayload(network string, mtu int) int {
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

// addPort adds to an IP route the port that holds its source address.
func (p *Provider) addPort(ports []sysfs.Port, path provider.Path) (provider.Path, error) {
	port, iface, err := p.portOf(ports, path.Local)
	if err != nil {
		return provider.Path{}, err
	}
	path.Device, path.Port, path.Interface = port.Device, port.Num, iface
	if path.MTU.Known() {
		path.MTU.Value = maxPayload(p.network, path.MTU.Value)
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
	return p.addPort(ports, path)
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
		route, err := p.addPort(ports, route)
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
	// These figures are IPoIB's, and do not apply to the subnet's paths.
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

var errNoDatagrams = fmt.Errorf("iWARP has no datagrams: %w", errors.ErrUnsupported)
