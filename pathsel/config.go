package pathsel

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A Config says where to look for paths, and what is known about them already.
// The zero value works, and its methods are safe for concurrent use.
type Config struct {
	// Providers, Source, Resolver and Class are as in conn.Dialer. With
	// [Config.Require], those that are not set are taken from the Dialer.
	Providers []provider.Provider
	Source    netip.Addr
	Resolver  *net.Resolver
	Class     qos.Class

	// Addrs are up to 64 more addresses of the peer, which listens on the same port
	// at each.
	Addrs []netip.Addr
	// IgnoreAdvertised leaves out the other addresses that a listener advertises, so
	// that only those given and those from DNS are tried. What the listener says about
	// these is still used.
	IgnoreAdvertised bool
	// FlowLabels is how many variants to list of each path that can carry a flow
	// label, up to 64. Switches hash the label to choose among equal routes, so the
	// variants may take different routes, but they are not known to be disjoint.
	FlowLabels int

	// Labels add failure domains, such as racks or power feeds, to the paths.
	Labels []qos.Label
	// Figures replace the latency and bandwidth that the system reports. If several
	// match a path, the last one wins.
	Figures []Figures

	// Probe says what to measure.
	Probe Probe
	// Timeout is how long a path may stay silent before it counts as unreachable.
	// It is from 10 ms to 1 min. Zero means 2 s, or with [Config.Require] a
	// quarter of the Dialer's FailureTimeout if that is less.
	Timeout time.Duration
	// Interval is how often [Config.Watch] lists the paths again when no change has
	// been announced. It is at least 100 ms; zero means 10 s.
	Interval time.Duration
}

// Figures are the latency and bandwidth that an operator states for some paths. A
// measurement replaces them.
type Figures struct {
	// Local and Remote, if valid, limit the figures to paths between these addresses.
	Local, Remote netip.Prefix
	// Latency is the round-trip time. A zero Latency or Bandwidth is ignored.
	Latency   time.Duration
	Bandwidth qos.Rate
}

// Probe says what is measured on each path.
type Probe uint8

// The levels of probing.
const (
	// ProbeLatency connects to the listener and times a few small messages.
	ProbeLatency Probe = iota
	// ProbeBandwidth also saturates each path in turn, for up to about a second in
	// each direction or 256 MiB in all.
	ProbeBandwidth
	// ProbeUnknownBandwidth is ProbeBandwidth for the paths whose bandwidth is
	// neither reported nor configured, and ProbeLatency for the rest.
	ProbeUnknownBandwidth
	// ProbeNothing sends nothing to the peer, and so learns nothing from it.
	ProbeNothing
)

const (
	maxAddrs      = 64
	maxFlowLabels = 64

	defaultTimeout = 2 * time.Second
	minTimeout     = 10 * time.Millisecond
	maxTimeout     = time.Minute

	defaultInterval = 10 * time.Second
	minInterval     = 100 * time.Millisecond
)

func (c *Config) timeout() time.Duration { return cmp.Or(c.Timeout, defaultTimeout) }

func (c *Config) validate() error {
	var errs []error
	check := func(bad bool, format string, args ...any) {
		if bad {
			errs = append(errs, fmt.Errorf("pathsel: "+format, args...))
		}
	}
	check(len(c.Addrs) > maxAddrs, "%d Addrs are over the limit of %d", len(c.Addrs), maxAddrs)
	for i, a := range c.Addrs[:min(len(c.Addrs), maxAddrs)] {
		check(!a.IsValid() || a.IsUnspecified() || a.IsMulticast(),
			"Addrs[%d] (%v) is not the address of one host", i, a)
	}
	check(c.FlowLabels < 0 || c.FlowLabels > maxFlowLabels,
		"FlowLabels %d is outside 0 to %d", c.FlowLabels, maxFlowLabels)
	check(c.Probe > ProbeNothing, "Probe %d is not one of the constants", c.Probe)
	check(c.timeout() < minTimeout || c.Timeout > maxTimeout,
		"Timeout %v is outside %v to %v", c.Timeout, minTimeout, maxTimeout)
	check(c.Interval != 0 && c.Interval < minInterval, "Interval %v is under %v", c.Interval, minInterval)
	for i, f := range c.Figures {
		check(f.Latency < 0 || f.Bandwidth < 0, "Figures[%d] is negative", i)
	}
	for _, l := range c.Labels {
		errs = append(errs, l.Validate())
	}
	return errors.Join(errs...)
}

// apply adds the configured labels and figures to p.
func (c *Config) apply(p *provider.Path) {
	for _, l := range c.Labels {
		applyLabel(p, l)
	}
	for _, f := range c.Figures {
		f.apply(p)
	}
}

// applyLabel adds a component to p for each end that l covers. A label on a physical
// port also covers the interfaces that are built on it, such as bonds and VLANs.
func applyLabel(p *provider.Path, l qos.Label) {
	if part, ok := l.Component(qos.Local, p.Local, p.Interface); ok {
		addComponents(p, part)
	} else if p.Ethernet != nil {
		for _, port := range p.Ethernet.Ports {
			if part, ok := l.Component(qos.Local, p.Local, port); ok {
				addComponents(p, part)
			}
		}
	}
	if part, ok := l.Component(qos.Remote, p.Remote.Addr(), ""); ok {
		addComponents(p, part)
	}
}

// apply sets p's figures if f covers p, except those that were measured.
func (f Figures) apply(p *provider.Path) {
	within := func(prefix netip.Prefix, a netip.Addr) bool {
		return !prefix.IsValid() || prefix.Contains(a.WithZone(""))
	}
	if !within(f.Local, p.Local) || !within(f.Remote, p.Remote.Addr()) {
		return
	}
	if f.Latency > 0 && p.Latency.Source != qos.Measured {
		p.Latency = qos.Figure[time.Duration]{Value: f.Latency, Source: qos.Configured}
	}
	if f.Bandwidth > 0 && p.Bandwidth.Source != qos.Measured {
		p.Bandwidth = qos.Figure[qos.Rate]{Value: f.Bandwidth, Source: qos.Configured}
	}
}
