package listen

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/protocol/probe"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

const (
	maxLabels = 32
	// addressesLifetime is how long the list of addresses is reused. One listing of
	// paths sends many probes, and they then share one query of the system.
	addressesLifetime = 100 * time.Millisecond
)

// Advertise converts from conn.Advertise, which documents the fields.
type Advertise struct {
	Only         []netip.Prefix
	Labels       []qos.Label
	Off          bool
	RefuseProbes bool
}

// Validate reports the settings that are invalid.
func (a Advertise) Validate() error {
	if len(a.Labels) > maxLabels {
		return fmt.Errorf("%d Advertise.Labels are over the limit of %d", len(a.Labels), maxLabels)
	}
	var errs []error
	for _, label := range a.Labels {
		errs = append(errs, label.Validate())
	}
	if slices.ContainsFunc(a.Only, func(p netip.Prefix) bool { return !p.IsValid() }) {
		errs = append(errs, errors.New("a prefix in Advertise.Only is invalid"))
	}
	return errors.Join(errs...)
}

// allows reports whether addr may be advertised.
func (a Advertise) allows(addr netip.Addr) bool {
	if len(a.Only) == 0 {
		return true
	}
	return slices.ContainsFunc(a.Only, func(p netip.Prefix) bool { return p.Contains(addr.WithZone("")) })
}

// describer returns the function that describes this end of the path by which the probe req
// has come. It returns nil if nothing is to be said of that path.
func (a Advertise) describer(p verbs.Provider, req verbs.Request) probe.Describer {
	local, remote := req.Addrs()
	steering := p.Traits().Steering
	if a.Off || !a.allows(local.Addr()) || steering == verbs.SteerNone {
		return nil
	}
	return func(seen verbs.Sighting) (probe.Description, bool) {
		if netinfo.IsOwn(remote.Addr()) {
			return probe.Description{}, false
		}
		var d probe.Description
		host, err := netinfo.Look()
		if err == nil {
			d.Seen = host.Sight(local.Addr(), remote.Addr())
			q := netinfo.EndQuery{Local: local, Peer: remote, Steering: steering, Seen: seen, Labels: a.Labels}
			d.End, _ = host.End(q) // without components, the prober treats the ports as unknown
		}
		a.withhold(&d)
		return d, true
	}
}

// withhold removes from d the subnets and the fixes that would reveal an address outside a.Only.
func (a Advertise) withhold(d *probe.Description) {
	if len(a.Only) == 0 {
		return
	}
	d.Seen.Subnets = slices.DeleteFunc(d.Seen.Subnets, func(p netip.Prefix) bool {
		return !slices.ContainsFunc(a.Only, p.Overlaps)
	})
	usedTables := make(map[uint32]bool)
	for _, f := range d.Fixes {
		if f.Kind == verbs.FixRule && a.allows(f.Prefix.Addr()) {
			usedTables[f.Table] = true
		}
	}
	d.Fixes = slices.DeleteFunc(d.Fixes, func(f verbs.Fix) bool {
		if f.Kind == verbs.FixRoute {
			return !usedTables[f.Table]
		}
		return f.Prefix.IsValid() && !a.allows(f.Prefix.Addr())
	})
}

// An advertiser lists a listener's addresses for the peers that probe it.
type advertiser struct {
	Advertise
	family   verbs.Family
	bindings func() []dial.Attempt

	mu       sync.Mutex
	list     []probe.Address
	listedAt time.Time
}

// addresses returns the list, which the caller must not change.
func (a *advertiser) addresses() []probe.Address {
	if a.Off {
		return nil
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.list != nil && time.Since(a.listedAt) <= addressesLifetime {
		return a.list
	}
	bindings := slices.DeleteFunc(slices.Clone(a.bindings()), func(b dial.Attempt) bool { return !servesRDMA(b) })
	devices := make(map[provider.Provider][]provider.Device)
	for _, b := range bindings {
		if devices[b.Provider] != nil {
			continue
		}
		var err error
		devices[b.Provider], err = b.Provider.Devices()
		if isFailure(err) && a.list != nil {
			return a.list // a peer would take a shorter list to mean that addresses have gone
		}
	}
	a.list = nil
	for _, b := range bindings {
		a.addBindingLocked(b, devices[b.Provider])
	}
	a.listedAt = time.Now()
	return a.list
}

// addBindingLocked adds each address of devices that b serves.
func (a *advertiser) addBindingLocked(b dial.Attempt, devices []provider.Device) {
	bound := b.Addr.Addr()
	found := false
	for _, d := range devices {
		for _, addr := range d.Addrs {
			coveredByWildcard := bound.IsUnspecified() && (bound.Is6() || addr.Is4()) && a.family.Has(addr)
			if addr == bound || coveredByWildcard {
				a.addLocked(b.Provider, d, addr)
				found = true
			}
		}
	}
	// All of 127.0.0.0/8 can be bound, but no interface lists all of it.
	if !found && bound.IsLoopback() {
		a.addLocked(b.Provider, provider.Device{}, bound)
	}
}

func (a *advertiser) addLocked(p provider.Provider, d provider.Device, addr netip.Addr) {
	if !a.allows(addr) {
		return
	}
	if i := slices.IndexFunc(a.list, func(known probe.Address) bool { return known.Addr == addr }); i >= 0 {
		a.list[i].Networks = append(a.list[i].Networks, p.Network())
		return
	}
	a.list = append(a.list, probe.Address{
		Addr:       addr,
		Networks:   []string{p.Network()},
		Rate:       d.Rate,
		Components: a.components(p, d, addr),
	})
}

// usesHostInterfaces reports whether p's addresses belong to this host's network
// interfaces. A simulated fabric's do not, and it reports both ends of a path itself.
func usesHostInterfaces(p provider.Provider) bool { return p.Backend() != provider.Simulated }

// components lists what addr depends on at this end: the ports and adapters that
// the system reports, and the failure domains of the labels that cover it.
func (a *advertiser) components(p provider.Provider, d provider.Device, addr netip.Addr) []qos.Component {
	var components []qos.Component
	if usesHostInterfaces(p) {
		components, _ = netinfo.Components(addr) // after an error, the prober treats them as unknown
	}
	interfaces := []string{d.Interface}
	for _, c := range components {
		if c.Kind == qos.Port {
			interfaces = append(interfaces, c.Name)
		}
	}
	for _, label := range a.Labels {
		for _, name := range interfaces {
			c, covered := label.Component(qos.Local, addr, name)
			if covered && !slices.Contains(components, c) {
				components = append(components, c)
			}
		}
	}
	return components
}
