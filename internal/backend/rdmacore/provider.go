package rdmacore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/sysfs"
	"github.com/rdmaconn/rdmaconn/internal/base/sealed"
	"github.com/rdmaconn/rdmaconn/internal/topology/cabling"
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
			Steering:       verbs.SteerRoute,
			MaxConnectData: maxIWARPPrivateData,
			MaxAcceptData:  maxIWARPPrivateData,
			MaxRejectData:  maxIWARPPrivateData,
		}
	}
	steering := verbs.SteerAddress
	if p.network == InfiniBand {
		steering = verbs.SteerSubnet
	}
	return verbs.Traits{HostRefuses: true, Steering: steering, MaxConnectData: 56, MaxAcceptData: 196, MaxRejectData: 148}
}

// Devices implements provider.Provider. A port appears once for each interface
// on it, such as a VLAN or an IPoIB partition.
func (p *Provider) Devices() ([]provider.Device, error) {
	host.invalidate()
	ports, err := p.ports()
	if err != nil {
		return nil, err
	}
	return host.devicesOn(ports, time.Now().Add(gidPatience))
}

// devicesOn returns an entry for each interface on each port, and one for a port
// that has no interface. It waits for the GIDs of new addresses until deadline.
func (l *locator) devicesOn(ports []sysfs.Port, deadline time.Time) ([]provider.Device, error) {
	links, err := l.links()
	if err != nil {
		return nil, err
	}
	return l.matchLinks(ports, links, deadline)
}

// matchLinks is devicesOn for the given interfaces.
func (l *locator) matchLinks(
	ports []sysfs.Port, links []provider.Device, deadline time.Time,
) ([]provider.Device, error) {
	carried := make([]map[portID][]netip.Addr, len(links))
	for i, link := range links {
		var err error
		carried[i], err = l.addrsByPort(ports, link, deadline)
		if err != nil {
			return nil, err
		}
	}
	var devices []provider.Device
	for _, port := range ports {
		active, err := l.sysfs.Active(port)
		if err != nil {
			return nil, err
		}
		base := provider.Device{Name: port.Device, Port: port.Num, Up: active}
		base.NUMANode = l.sysfs.Attachment(port.Device).Node
		if port.Network == InfiniBand {
			base.Rate = l.sysfs.Rate(port)
		}
		before := len(devices)
		for i, link := range links {
			if addrs, ok := carried[i][idOf(port)]; ok {
				d := base
				d.Interface, d.Addrs = link.Interface, addrs
				d.Up = d.Up && link.Up
				d.MTU = maxPayload(port.Network, link.MTU)
				d.Rate = cmp.Or(d.Rate, link.Rate)
				d.NUMANode = cmp.Or(d.NUMANode, link.NUMANode)
				devices = append(devices, d)
			}
		}
		if len(devices) == before {
			devices = append(devices, base)
		}
	}
	return devices, nil
}

type portID struct {
	device string
	num    int
}

func idOf(port sysfs.Port) portID { return portID{port.Device, port.Num} }

// addrsByPort returns the addresses of link that each port carries. Those of ports that
// are beneath link have an entry even if they carry none.
func (l *locator) addrsByPort(
	ports []sysfs.Port, link provider.Device, deadline time.Time,
) (map[portID][]netip.Addr, error) {
	// The kernel's answers do not depend on this, so only a shortage is fatal.
	beneath, err := l.sysfs.Beneath(ports, link.Interface)
	if verbs.DescriptorShortage(err) != nil {
		return nil, err
	}
	addrs := make(map[portID][]netip.Addr)
	for _, port := range beneath {
		addrs[idOf(port)] = nil
	}
	for _, addr := range link.Addrs {
		at, err := l.findBy(localAddr{addr, link.Interface}, deadline)
		if err != nil {
			return nil, err
		}
		if at.found {
			addrs[idOf(at.port)] = append(addrs[idOf(at.port)], addr)
		}
	}
	return addrs, nil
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
func (p *Provider) addPort(ctx context.Context, ports []sysfs.Port, path provider.Path) (provider.Path, error) {
	port, iface, err := p.portOf(ctx, ports, path.Local)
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
		path.Ethernet.FlowLabels = p.network == RoCE && flowLabelChoosesPath(driverOf(port.Vendor, port.Part))
	}
	return path, nil
}

// Route implements verbs.Provider. On InfiniBand it leaves the choice among the
// subnet's paths to the kernel, when the path is dialed.
func (p *Provider) Route(ctx context.Context, q verbs.Query) (provider.Path, error) {
	ports, err := p.ports()
	if errors.Is(err, verbs.ErrNoDevice) && p.routesThrough(ports, q) {
		err = verbs.Unusable(err)
	}
	if err != nil {
		return provider.Path{}, err
	}
	path, err := netinfo.Route(p, q)
	if err != nil {
		return provider.Path{}, err
	}
	return p.addPort(ctx, ports, path)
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
		route, err := p.addPort(ctx, ports, route)
		found := []provider.Path{route}
		if err == nil && p.network == InfiniBand {
			found, err = p.subnetPaths(ctx, route, q.Class)
		}
		if err != nil {
			errs = append(errs, err)
			continue
		}
		attachment := host.sysfs.Attachment(route.Device)
		for i := range found {
			cabling.AddAdapter(&found[i], attachment)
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
	route.Limits, route.MiddleUnseen = nil, true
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
