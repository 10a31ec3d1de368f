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
	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/protocol/probe"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// Enumerate is [Config.Enumerate] with the zero Config.
func Enumerate(ctx context.Context, network, address string) ([]provider.Path, error) {
	return new(Config).Enumerate(ctx, network, address)
}

// Enumerate lists the paths to address, which is as for conn.Dial. It covers each
// provider, device and source address, and each address of the peer that DNS,
// c.Addrs or the listener itself names. It probes the paths as c.Probe says.
//
// Paths that do not work are listed too, marked as unreachable. Enumerate fails
// when there is no path even to try.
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
	family    verbs.Family
	providers []verbs.Provider
	// greetings are from the last run in which one of the caller's addresses
	// answered. They name the listener's other addresses, so it can still be found
	// while the caller's are unreachable.
	greetings []probe.Greeting
}

func (c *Config) newSurvey(network, address string) (*survey, error) {
	filter := dial.Filter{Network: network}
	s := &survey{Config: *c, address: address, family: filter.Family()}
	s.Source = dial.NormalizeSource(s.Source)
	if err := filter.Validate(); err != nil {
		return nil, err
	}
	given := c.Providers
	if len(given) == 0 {
		given = conn.SystemProviders()
	}
	admitted, foreign := filter.Apply(given)
	if foreign >= 0 {
		return nil, fmt.Errorf("pathsel: Providers[%d] is not from a provider package", foreign)
	}
	for _, p := range admitted {
		if !slices.Contains(s.providers, p) {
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
	remotes, err := dial.LookupPeer(ctx, s.Resolver, s.family, s.address, maxAddrs, s.Addrs)
	if err != nil {
		return nil, err
	}
	remotes = slices.DeleteFunc(remotes, func(remote netip.AddrPort) bool {
		return !dial.CanReach(s.Source, remote.Addr())
	})
	if len(remotes) == 0 {
		return nil, fmt.Errorf("pathsel: Source %v cannot reach %q, which is of another family", s.Source, s.address)
	}
	return remotes, nil
}

// A target is a provider and one of the peer's addresses, with the paths that were
// found between them.
type target struct {
	provider verbs.Provider
	remote   netip.AddrPort
	// advertisedBy identifies the listener that advertised the address, and is zero
	// if the caller gave it. An advertised address counts as reachable only if that
	// same listener answers there.
	advertisedBy uint64

	paths    []provider.Path
	err      error          // why the provider could not list the paths
	greeting probe.Greeting // zero unless a probe was answered
	// described holds what the listener said of its end of each path, or nil.
	described map[*provider.Path]*probe.Description
}

// run lists and probes the paths once.
func (s *survey) run(ctx context.Context) ([]provider.Path, error) {
	given, err := s.resolve(ctx)
	if err != nil {
		return nil, err
	}
	targets := s.givenTargets(given, false)
	s.explore(ctx, targets)
	greetings := addGreetings(nil, targets)

	// Using an exclusive provider denies its address to other processes. It is tried
	// here only if no listener has listed its addresses, and otherwise below only if
	// a listener advertises its network.
	if !slices.ContainsFunc(greetings, func(g probe.Greeting) bool { return len(g.Addresses) > 0 }) {
		exclusive := s.givenTargets(given, true)
		s.explore(ctx, exclusive)
		greetings = addGreetings(greetings, exclusive)
		targets = append(targets, exclusive...)
	}
	if len(greetings) > 0 {
		s.greetings = greetings
	}
	advertised := s.advertisedTargets(given, targets)
	s.explore(ctx, advertised)
	targets = append(targets, advertised...)

	paths, err := s.collect(targets)
	if err == nil {
		noteMistakes(paths, s.strayLabels())
		s.measureBandwidths(ctx, paths)
	}
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	return paths, err
}

// givenTargets pairs the caller's addresses with either the exclusive providers or
// the others.
func (s *survey) givenTargets(given []netip.AddrPort, exclusive bool) []*target {
	var targets []*target
	for _, p := range s.providers {
		if p.Traits().Exclusive != exclusive {
			continue
		}
		for _, remote := range given {
			targets = append(targets, &target{provider: p, remote: remote})
		}
	}
	return targets
}

// addGreetings appends the greetings of the listeners that are not in known yet.
func addGreetings(known []probe.Greeting, targets []*target) []probe.Greeting {
	for _, t := range targets {
		g := t.greeting
		isKnown := slices.ContainsFunc(known, func(k probe.Greeting) bool { return k.Listener == g.Listener })
		if g.Listener == 0 || isKnown {
			continue
		}
		// What a listener may advertise depends on the address at which it was
		// reached, and only the target knows that.
		reached := t.remote.Addr()
		g.Addresses = slices.DeleteFunc(slices.Clone(g.Addresses), func(a probe.Address) bool {
			return a.Addr != reached && !probe.Offered(reached, a.Addr)
		})
		known = append(known, g)
	}
	return known
}

// advertisedTargets returns the targets that listeners have advertised, except
// those in explored.
func (s *survey) advertisedTargets(given []netip.AddrPort, explored []*target) []*target {
	var targets []*target
	newAddrs := 0
	for _, g := range s.greetings {
		for _, a := range g.Addresses {
			remote := netip.AddrPortFrom(a.Addr, given[0].Port())
			var advertisedBy uint64
			if !slices.Contains(given, remote) {
				if !s.family.Has(a.Addr) {
					continue
				}
				advertisedBy = g.Listener
				newAddrs++
				if newAddrs > maxAddrs || s.IgnoreAdvertised || !dial.CanReach(s.Source, a.Addr) {
					continue
				}
			}
			for _, p := range s.providers {
				same := func(t *target) bool { return t.provider == p && t.remote == remote }
				duplicate := slices.ContainsFunc(explored, same) || slices.ContainsFunc(targets, same)
				if slices.Contains(a.Networks, p.Network()) && !duplicate {
					targets = append(targets, &target{provider: p, remote: remote, advertisedBy: advertisedBy})
				}
			}
		}
	}
	return targets
}

// explore lists and probes the paths of each target.
func (s *survey) explore(ctx context.Context, targets []*target) {
	var g errgroup.Group
	g.SetLimit(probe.MaxPerPeer)
	for _, t := range targets {
		g.Go(func() error {
			t.paths, t.err = t.provider.Paths(ctx, verbs.Query{Local: s.Source, Remote: t.remote, Class: s.Class})
			t.paths = s.withFlowLabels(t.paths)
			t.described = make(map[*provider.Path]*probe.Description)
			return nil
		})
	}
	_ = g.Wait() // each target keeps its own error
	if s.Probe != ProbeNothing {
		s.probeAll(ctx, targets)
	}
}

const flowLabelNote = "a flow label may change the route, which is not known to be disjoint from others"

// withFlowLabels returns copies of paths that are safe to append to. They are
// followed by s.FlowLabels variants of each path that can carry an IPv6 flow label.
func (s *survey) withFlowLabels(paths []provider.Path) []provider.Path {
	all := make([]provider.Path, len(paths))
	for i, p := range paths {
		p.Components = slices.Clip(p.Components)
		p.Limits = slices.Clip(p.Limits)
		p.Notes = slices.Clip(p.Notes)
		all[i] = p
	}
	for i := range uint32(s.FlowLabels) {
		for _, p := range all[:len(paths)] {
			if p.Ethernet != nil && p.Ethernet.FlowLabels {
				p.FlowLabel = flowLabel(i)
				forgetRoute(&p)
				p.Notes = slices.Clip(append(p.Notes, flowLabelNote))
				all = append(all, p)
			}
		}
	}
	return all
}

// flowLabel returns the label of the variant with index i. The labels vary in all
// of their bits, because switches hash only some. They are the same in every run,
// so that paths can be compared. They stay below 0x80000, since Linux may reserve
// the rest.
func flowLabel(i uint32) uint32 { return ((i + 1) * 0x4f1bb) & 0x7ffff }

// collect returns the paths of targets, in the order of their providers.
func (s *survey) collect(targets []*target) ([]provider.Path, error) {
	slices.SortStableFunc(targets, func(a, b *target) int {
		return slices.Index(s.providers, a.provider) - slices.Index(s.providers, b.provider)
	})
	var paths []provider.Path
	var failed []conn.Attempt
	ends := s.newEndFinder(targets)
	for _, t := range targets {
		if t.err == nil && len(t.paths) > 0 {
			paths = append(paths, s.annotatedPaths(t, ends)...)
			continue
		}
		err := cmp.Or(t.err, verbs.ErrUnreachable)
		failed = append(failed, conn.Attempt{Provider: t.provider, Addr: t.remote, Err: err})
		if !errors.Is(err, verbs.ErrNoDevice) {
			p := provider.Path{Provider: t.provider, Remote: t.remote, Target: s.address}
			markUnreachable(&p, qos.Reported, err)
			paths = append(paths, p)
		}
	}
	if len(failed) == len(targets) {
		return nil, &conn.AttemptsError{Attempts: failed}
	}
	return paths[:min(len(paths), maxPaths)], nil
}

// annotatedPaths returns t's paths, with what the listener and the Config say of them.
func (s *survey) annotatedPaths(t *target, ends *endFinder) []provider.Path {
	listed := s.listedAddresses(t)
	unconfirmed := t.advertisedBy != 0 && t.greeting.Listener == 0
	var paths []provider.Path
	for i, p := range t.paths {
		if unconfirmed && !unreachable(&p) {
			markUnreachable(&p, qos.Reported, errUnconfirmed)
		}
		ends.addEnds(&p, listed, t.described[&t.paths[i]])
		p.Target = s.address
		s.apply(&p)
		paths = append(paths, p)
	}
	return paths
}

// listedAddresses returns all the addresses of the listener that has t's, if one is known.
func (s *survey) listedAddresses(t *target) []probe.Address {
	if t.greeting.Listener != 0 {
		return t.greeting.Addresses
	}
	for _, g := range s.greetings {
		if addressIn(g.Addresses, t.remote.Addr()).Addr.IsValid() {
			return g.Addresses
		}
	}
	return nil
}

// addComponents adds those of parts that p does not have yet.
func addComponents(p *provider.Path, parts ...qos.Component) {
	for _, part := range parts {
		if !slices.Contains(p.Components, part) {
			p.Components = append(p.Components, part)
		}
	}
}
