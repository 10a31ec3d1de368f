package pathsel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/protocol/probe"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// Enumerate is [Config.Enumerate] with the zero Config.
func Enumerate(ctx context.Context, network, address string) ([]provider.Path, error) {
	return new(Config).Enumerate(ctx, network, address)
}

// Enumerate lists the paths to address, which is as for conn.Dial: from each
// provider, device and source address, to each address of the peer that DNS, c
// or the listener itself names. It probes them as c.Probe says.
//
// Paths that do not work are listed too, as unreachable. The error is for when
// there is no path even to try.
func (c *Config) Enumerate(ctx context.Context, network, address string) ([]provider.Path, error) {
	s, err := c.newSurvey(network, address)
	if err != nil {
		return nil, opError(network, err)
	}
	paths, err := s.run(ctx)
	return paths, opError(network, err)
}

func opError(network string, err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: "list paths", Net: network, Err: err}
}

// A survey lists the paths to one peer, as often as it is run.
type survey struct {
	Config
	address   string
	providers []verbs.Provider
	// greetings are what the given addresses said when any last answered. They
	// lead to the listener while those addresses are cut off.
	greetings []probe.Greeting
}

func (c *Config) newSurvey(network, address string) (*survey, error) {
	s := &survey{Config: *c, address: address}
	if s.Source = s.Source.Unmap(); s.Source.IsUnspecified() {
		s.Source = netip.Addr{}
	}
	if !slices.Contains([]string{"rdma", "ib", "roce", "iwarp"}, network) {
		return nil, net.UnknownNetworkError(network)
	}
	given := c.Providers
	if len(given) == 0 {
		given = conn.SystemProviders()
	}
	for i, g := range given {
		p, ok := g.(verbs.Provider)
		if !ok {
			return nil, fmt.Errorf("pathsel: Providers[%d] is not from a provider package", i)
		}
		if (network == "rdma" || network == p.Network()) && !slices.Contains(s.providers, p) {
			s.providers = append(s.providers, p)
		}
	}
	if len(s.providers) == 0 {
		return nil, fmt.Errorf("%w: the providers given have no %q", verbs.ErrNoDevice, network)
	}
	return s, c.validate()
}

// resolve returns the addresses that the caller gave, by name or in Addrs.
func (s *survey) resolve(ctx context.Context) ([]netip.AddrPort, error) {
	host, service, err := net.SplitHostPort(s.address)
	if err != nil {
		return nil, err
	}
	port, err := s.Resolver.LookupPort(ctx, "tcp", service)
	if err != nil {
		return nil, err
	}
	literal, err := netip.ParseAddr(cmp.Or(host, "127.0.0.1"))
	ips := []netip.Addr{literal}
	if err != nil {
		if ips, err = s.Resolver.LookupNetIP(ctx, "ip", host); err != nil {
			return nil, err
		}
	}
	var remotes []netip.AddrPort
	for _, ip := range slices.Concat(ips[:min(len(ips), maxAddrs)], s.Addrs) {
		switch ip = ip.Unmap(); ip {
		case netip.IPv4Unspecified():
			ip = netip.AddrFrom4([4]byte{127, 0, 0, 1})
		case netip.IPv6Unspecified():
			ip = netip.IPv6Loopback()
		}
		if remote := netip.AddrPortFrom(ip, uint16(port)); s.suitsSource(ip) && !slices.Contains(remotes, remote) {
			remotes = append(remotes, remote)
		}
	}
	if len(remotes) == 0 {
		return nil, fmt.Errorf("pathsel: Source %v cannot reach %q, which is of another family", s.Source, s.address)
	}
	return remotes, nil
}

func (s *survey) suitsSource(remote netip.Addr) bool {
	return !s.Source.IsValid() || s.Source.Is4() == remote.Is4()
}

// A lead is a provider and an address to ask it about, with what came of that.
type lead struct {
	provider verbs.Provider
	remote   netip.AddrPort
	// vouchedBy is the listener that advertised the address, if the caller did
	// not give it. The paths count only if that listener answers on them.
	vouchedBy uint64

	paths    []provider.Path
	err      error
	greeting probe.Greeting
}

func (s *survey) run(ctx context.Context) ([]provider.Path, error) {
	given, err := s.resolve(ctx)
	if err != nil {
		return nil, err
	}
	// An exclusive provider is left alone unless the listener asks for it, or
	// says nothing.
	var leads []*lead
	var heard []probe.Greeting
	for _, exclusive := range []bool{false, true} {
		if slices.ContainsFunc(heard, func(g probe.Greeting) bool { return len(g.Addresses) > 0 }) {
			break
		}
		var more []*lead
		for _, p := range s.providers {
			for _, remote := range given {
				if p.Traits().Exclusive == exclusive {
					more = append(more, &lead{provider: p, remote: remote})
				}
			}
		}
		s.follow(ctx, more)
		leads, heard = append(leads, more...), greetingsOf(heard, more)
	}
	if len(heard) > 0 {
		s.greetings = heard
	}
	more := s.advertised(given, leads)
	s.follow(ctx, more)
	leads = append(leads, more...)

	paths, err := s.collect(leads)
	if err == nil {
		s.measureBandwidths(ctx, paths)
	}
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	return paths, err
}

// greetingsOf adds to known the greetings of other listeners.
func greetingsOf(known []probe.Greeting, leads []*lead) []probe.Greeting {
	for _, l := range leads {
		if g := l.greeting; g.Listener != 0 && !slices.ContainsFunc(known, func(k probe.Greeting) bool { return k.Listener == g.Listener }) {
			// What it may not offer is dropped here, where the address reached is known.
			g.Addresses = slices.DeleteFunc(slices.Clone(g.Addresses), func(a probe.Address) bool {
				return a.Addr != l.remote.Addr() && !probe.Offered(l.remote.Addr(), a.Addr)
			})
			known = append(known, g)
		}
	}
	return known
}

// advertised returns the leads that listeners have named and that are not done.
func (s *survey) advertised(given []netip.AddrPort, done []*lead) []*lead {
	var leads []*lead
	budget := maxAddrs
	for _, g := range s.greetings {
		for _, a := range g.Addresses {
			remote, vouchedBy := netip.AddrPortFrom(a.Addr, given[0].Port()), g.Listener
			if slices.Contains(given, remote) {
				vouchedBy = 0
			} else if budget--; budget < 0 || s.IgnoreAdvertised || !s.suitsSource(a.Addr) {
				continue
			}
			for _, p := range s.providers {
				same := func(l *lead) bool { return l.provider == p && l.remote == remote }
				if slices.Contains(a.Networks, p.Network()) && !slices.ContainsFunc(done, same) && !slices.ContainsFunc(leads, same) {
					leads = append(leads, &lead{provider: p, remote: remote, vouchedBy: vouchedBy})
				}
			}
		}
	}
	return leads
}

// follow lists and probes the paths of each lead.
func (s *survey) follow(ctx context.Context, leads []*lead) {
	var g errgroup.Group
	g.SetLimit(probe.MaxPerPeer)
	for _, l := range leads {
		g.Go(func() error {
			l.paths, l.err = l.provider.Paths(ctx, verbs.Query{Local: s.Source, Remote: l.remote, Class: s.Class})
			l.paths = s.withFlowLabels(l.paths)
			return nil
		})
	}
	_ = g.Wait() // each lead keeps its own error
	if s.Probe != ProbeNothing {
		s.probeAll(ctx, leads)
	}
}

// withFlowLabels returns copies of paths that are ours to change, followed by
// their variants.
func (s *survey) withFlowLabels(paths []provider.Path) []provider.Path {
	all := make([]provider.Path, len(paths))
	for i, p := range paths {
		p.Components, p.Notes = slices.Clip(p.Components), slices.Clip(p.Notes)
		all[i] = p
	}
	for i := range uint32(s.FlowLabels) {
		for _, p := range all[:len(paths)] {
			if p.Ethernet != nil && p.Ethernet.FlowLabels {
				// The labels differ in all their bits, since switches hash only
				// some, and are the same each time, so that paths can be compared.
				// Linux may reserve those from 0x80000 on.
				p.FlowLabel = (i + 1) * 0x4f1bb & 0x7ffff
				p.Notes = slices.Clip(append(p.Notes, "a flow label may change the route, which is not known to be disjoint from others"))
				all = append(all, p)
			}
		}
	}
	return all
}

// collect returns the paths in the order of their providers, with all that is
// known of them.
func (s *survey) collect(leads []*lead) ([]provider.Path, error) {
	slices.SortStableFunc(leads, func(a, b *lead) int {
		return slices.Index(s.providers, a.provider) - slices.Index(s.providers, b.provider)
	})
	var paths []provider.Path
	var failed []conn.Attempt
	for _, l := range leads {
		if l.err != nil || len(l.paths) == 0 {
			err := cmp.Or(l.err, verbs.ErrUnreachable)
			failed = append(failed, conn.Attempt{Provider: l.provider, Addr: l.remote, Err: err})
			if !errors.Is(err, verbs.ErrNoDevice) {
				p := provider.Path{Provider: l.provider, Remote: l.remote, Target: s.address}
				giveUpOn(&p, qos.Reported, err)
				paths = append(paths, p)
			}
			continue
		}
		far := s.farEnd(l)
		for _, p := range l.paths {
			if l.vouchedBy != 0 && l.greeting.Listener == 0 && !unreachable(&p) {
				giveUpOn(&p, qos.Reported, errUnconfirmed)
			}
			addComponents(&p, far.Components...)
			if far.Rate > 0 && p.Bandwidth.Known() {
				p.Bandwidth.Value = min(p.Bandwidth.Value, far.Rate)
			}
			p.Target = s.address
			s.apply(&p)
			paths = append(paths, p)
		}
	}
	if len(failed) == len(leads) {
		return nil, &conn.AttemptsError{Attempts: failed}
	}
	return paths[:min(len(paths), maxPaths)], nil
}

// farEnd returns what a listener says about the lead's address, if anything.
func (s *survey) farEnd(l *lead) probe.Address {
	greetings := s.greetings
	if l.greeting.Listener != 0 {
		greetings = []probe.Greeting{l.greeting}
	}
	for _, g := range greetings {
		if i := slices.IndexFunc(g.Addresses, func(a probe.Address) bool { return a.Addr == l.remote.Addr().WithZone("") }); i >= 0 {
			return g.Addresses[i]
		}
	}
	return probe.Address{}
}

func addComponents(p *provider.Path, parts ...qos.Component) {
	for _, part := range parts {
		if !slices.Contains(p.Components, part) {
			p.Components = append(p.Components, part)
		}
	}
}
