package dial

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A PathRequest converts to conn.PathRequest, which documents the fields.
type PathRequest struct {
	Network, Address string
	Providers        []provider.Provider
	Source           netip.Addr
	Resolver         *net.Resolver
	Class            qos.Class
	FailureTimeout   time.Duration
	Redial           bool
	Offered          []netip.Addr
}

// A PathPlan converts from conn.PathPlan, which documents the fields.
type PathPlan struct {
	Paths       []provider.Path
	Together    bool
	Survive     qos.Domains
	Stripe      bool
	Class       qos.Class
	ServiceRate qos.Rate
}

// A candidate is one way to connect.
type candidate struct {
	provider verbs.Provider
	remote   netip.AddrPort
	path     *provider.Path // nil if routing chooses the path

	// preference is its place in the caller's order, and index its place in this dial's.
	// They differ if any candidate is demoted, which means put last for a recent failure.
	preference, index int
	demoted, last     bool

	started bool    // a race has made an attempt
	err     error   // why the candidate is not in use
	refusal refusal // the host's answer to the attempt, if that failed
	// doesNotWork means that the attempt gave evidence against trying it first again.
	doesNotWork bool
}

func (d *dialer) anyCandidate(match func(*candidate) bool) bool {
	for i := range d.candidates {
		if match(&d.candidates[i]) {
			return true
		}
	}
	return false
}

func (c *candidate) attempt() Attempt {
	return Attempt{Provider: c.provider, Addr: c.remote, Err: c.err}
}

// wasTried reports whether an attempt was started, and had a device to use.
func (c *candidate) wasTried() bool { return rankOf(c.err) != rankNoDevice }

// listCandidates fills in d.candidates, in the order in which to try them.
func (d *dialer) listCandidates(ctx context.Context) error {
	providers, err := d.Select(d.Providers)
	if err != nil {
		return err
	}
	if err := ctx.Err(); err != nil {
		return &ContextError{Err: err}
	}
	trace := d.Tracer.Stages(nil, netip.AddrPort{})
	if d.Paths == nil && d.claim != nil {
		return d.listOffered(providers)
	}
	if d.Paths == nil {
		return d.listRouted(ctx, providers, trace)
	}
	err = trace.Run(verbs.StagePaths, func() error { return d.listPlanned(ctx, providers) })
	if err != nil && ctx.Err() != nil {
		return &ContextError{Err: ctx.Err()}
	}
	return verbs.ExplainShortage(err)
}

// listRouted makes a candidate of each pair of a provider and a peer's address.
func (d *dialer) listRouted(ctx context.Context, providers []verbs.Provider, trace verbs.Trace) error {
	remotes, err := d.reachableRemotes(ctx, trace)
	if err != nil {
		return err
	}
	d.listLocal(ctx, providers, remotes)
	for _, p := range providers {
		for _, remote := range remotes {
			d.candidates = append(d.candidates, candidate{provider: p, remote: remote})
		}
	}
	d.orderCandidates()
	return nil
}

// reachableRemotes returns the peer's addresses that suit the source. There is at least one.
func (c *Config) reachableRemotes(ctx context.Context, trace verbs.Trace) ([]netip.AddrPort, error) {
	if c.remotes != nil {
		return c.remotes, nil
	}
	remotes, err := lookupRemote(ctx, c.Resolver, trace, c.Family(), c.Address)
	if err != nil {
		return nil, err
	}
	remotes = slices.DeleteFunc(remotes, func(remote netip.AddrPort) bool { return !CanReach(c.Source, remote.Addr()) })
	if len(remotes) == 0 {
		return nil, fmt.Errorf("%q has no address of the same family as Source %v", c.Address, c.Source)
	}
	return remotes, nil
}

// listPlanned makes a candidate of each path that d.Paths chooses.
func (d *dialer) listPlanned(ctx context.Context, providers []verbs.Provider) error {
	d.request = PathRequest{
		Network:        d.Network,
		Address:        d.Address,
		Source:         d.Source,
		Resolver:       d.Resolver,
		Class:          d.Options.Class,
		FailureTimeout: d.Options.Timeout(),
		Redial:         d.redial,
	}
	for _, p := range providers {
		d.request.Providers = append(d.request.Providers, p)
	}
	plan, err := d.askPaths(ctx, d.request)
	if err != nil {
		return err
	}
	if len(plan.Paths) == 0 {
		return fmt.Errorf("%w: Paths gave no path", verbs.ErrUnreachable)
	}
	d.plan = plan
	if plan.Class != qos.DefaultClass {
		d.Options.Class = plan.Class
	}
	for i := range plan.Paths {
		path := &plan.Paths[i]
		p, ok := path.Provider.(verbs.Provider)
		if !ok {
			return fmt.Errorf("path %d has no provider", i)
		}
		if !d.Admits(p) {
			return fmt.Errorf("path %d uses %s, which the network or Backend rules out", i, verbs.Name(p))
		}
		if !d.Family().Has(path.Remote.Addr()) {
			return fmt.Errorf("path %d leads to %v, which the network %q rules out", i, path.Remote, d.Network)
		}
		d.candidates = append(d.candidates, candidate{provider: p, remote: path.Remote, path: path})
	}
	d.orderCandidates()
	return nil
}
