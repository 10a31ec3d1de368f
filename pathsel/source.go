package pathsel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/base/cache"
	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// Use returns a value for conn.Dialer.Paths that takes exactly these paths, with
// no look-up, query or probe. Several paths make one connection over all of
// them. Paths from [Select] bring the requirements that they were chosen for.
//
// Dialing a path that no longer exists gives conn.ErrStalePath. The address dialed
// must be the one that the paths were listed for, or one that they lead to.
func Use(paths ...provider.Path) conn.PathSource { return &fixedSource{slices.Clone(paths)} }

type fixedSource struct{ paths []provider.Path }

func (f *fixedSource) Plan(_ context.Context, req conn.PathRequest) (conn.PathPlan, error) {
	if len(f.paths) == 0 {
		return conn.PathPlan{}, errors.New("pathsel: Use was given no path")
	}
	literal, _ := netip.ParseAddrPort(req.Address) // a host name can match only a Target
	leadsThere := func(p provider.Path) bool {
		return p.Target == "" || p.Target == req.Address || p.Remote == literal
	}
	if !slices.ContainsFunc(f.paths, leadsThere) {
		return conn.PathPlan{}, fmt.Errorf("pathsel: the paths given to Use lead to %q, not to %q",
			f.paths[0].Target, req.Address)
	}
	need := f.paths[0].Need
	if need.Survive.And() != "" && len(f.paths) == 1 {
		// The caller took one path of a pair, for example to open an endpoint on each.
		need.Survive = ""
	}
	return newPlan(slices.Clone(f.paths), need), nil
}

// newPlan says how a connection uses the chosen paths.
func newPlan(chosen []provider.Path, need qos.Requirements) conn.PathPlan {
	tooNarrow := func(p provider.Path) bool { return bandwidthOf(&p).Value < need.MinBandwidth }
	several := len(chosen) > 1
	return conn.PathPlan{
		Paths:       chosen,
		Together:    several,
		Stripe:      several && (need.Prefer.Stripe || slices.ContainsFunc(chosen, tooNarrow)),
		Survive:     need.Survive.And(),
		Class:       need.Class,
		ServiceRate: need.ServiceRate,
	}
}

// Require is [Config.Require] with the zero Config.
func Require(need qos.Requirements) conn.PathSource { return new(Config).Require(need) }

// Require returns a value for conn.Dialer.Paths that lists the paths to each
// peer dialed and takes what [Select] chooses, or fails with a [*NoPathError].
// If that is one path and it does not connect, the next best paths that meet need
// are tried. With MinBandwidth, unknown bandwidths are measured.
//
// Dials to one peer share a listing for 5 s, so keep the value and reuse it.
func (c *Config) Require(need qos.Requirements) conn.PathSource {
	r := &requireSource{config: *c, need: need}
	r.peers.Limit = maxPeers
	return r
}

const (
	// listingLifetime is how long dials share a listing.
	listingLifetime = 5 * time.Second
	// maxPeers bounds the peers that one Require remembers.
	maxPeers = 1024
	// peerLifetime keeps a peer until it is evicted. Its survey knows the listener's
	// other addresses, which are needed when the dialed one stops working.
	peerLifetime = time.Duration(math.MaxInt64)
)

type requireSource struct {
	config Config
	need   qos.Requirements

	// mu makes looking for a peer and adding it one step.
	mu    sync.Mutex
	peers cache.Cache[peerKey, *peer]
}

// A peerKey holds everything that a listing depends on, except the providers and the
// offered addresses: a slice cannot be part of a key.
type peerKey struct {
	network, address string
	source           netip.Addr
	resolver         *net.Resolver
	class            qos.Class
	timeout          time.Duration
	// hasControl stands for the Dialer's Control, which may rule out providers.
	hasControl bool
}

// A peer holds the result of the last listing for one address.
type peer struct {
	providers []provider.Provider
	offered   []netip.Addr
	// finished counts the listings that ran to their end.
	finished atomic.Uint64

	// listing is a lock that guards the fields below. Unlike a mutex, it can be waited
	// for with a context.
	listing  *semaphore.Weighted
	survey   *survey
	listedAt time.Time
	plan     conn.PathPlan
	err      error
}

// isFreshLocked reports whether the last listing succeeded and is recent. The caller
// holds p.listing.
func (p *peer) isFreshLocked() bool {
	return p.finished.Load() > 0 && p.err == nil && time.Since(p.listedAt) < listingLifetime
}

func (r *requireSource) Plan(ctx context.Context, req conn.PathRequest) (conn.PathPlan, error) {
	p, err := r.peer(req, dial.HasControl(ctx))
	if err != nil {
		return conn.PathPlan{}, err
	}
	before := p.finished.Load()
	if err := p.listing.Acquire(ctx, 1); err != nil {
		return conn.PathPlan{}, err
	}
	defer p.listing.Release(1)

	// A dial that waited for a listing takes its result, even a failure. Later dials
	// reuse only a success, and a redial does not reuse that.
	waited := p.finished.Load() != before
	reuse := waited || (!req.Redial && p.isFreshLocked())
	if !reuse {
		plan, err := r.choose(ctx, p.survey)
		if ctx.Err() != nil {
			return conn.PathPlan{}, ctx.Err() // the next waiter lists with its own context
		}
		if dial.ControlRefusal(ctx) != nil {
			return plan, err // another dial's Control may allow more
		}
		p.plan, p.err = plan, err
		p.listedAt = time.Now()
		p.finished.Add(1)
	}
	plan := p.plan
	plan.Paths = slices.Clone(plan.Paths)
	return plan, p.err
}

// choose lists the paths and makes a plan from those that Select chooses.
func (r *requireSource) choose(ctx context.Context, s *survey) (conn.PathPlan, error) {
	paths, err := s.run(ctx)
	if err != nil {
		return conn.PathPlan{}, err
	}
	need := r.need
	need.Class = s.Class
	chosen, err := Select(paths, need)
	if err != nil {
		return conn.PathPlan{}, s.withStrayLabels(err)
	}
	need = chosen[0].Need // its kinds of failure domain are those that the paths have
	if err := s.confirmTogether(ctx, chosen, need); err != nil {
		return conn.PathPlan{}, err
	}
	p := newPlan(chosen, need)
	if !p.Together {
		// One path is enough, so the next best are listed as fallbacks.
		ranked := Rank(paths, need)
		p.Paths = slices.Clone(ranked[:min(len(ranked), maxChosen)])
		for i := range p.Paths {
			p.Paths[i].Need = need
		}
	}
	return p, nil
}

// configFor returns r's Config with its unset fields filled in from req.
func (r *requireSource) configFor(req conn.PathRequest) Config {
	c := r.config
	c.Source = cmp.Or(c.Source, req.Source)
	c.Resolver = cmp.Or(c.Resolver, req.Resolver)
	c.Class = cmp.Or(r.need.Class, c.Class, req.Class)
	if c.Timeout == 0 && req.FailureTimeout > 0 {
		c.Timeout = max(min(defaultTimeout, req.FailureTimeout/4), minTimeout)
	}
	if r.need.MinBandwidth > 0 && c.Probe == ProbeLatency {
		c.Probe = ProbeUnknownBandwidth
	}
	if len(c.Providers) == 0 {
		c.Providers = req.Providers
	}
	if len(req.Offered) > 0 {
		// An upgrade leads only to the adapters that were offered.
		c.Addrs = req.Offered
		c.IgnoreAdvertised = true
		isRuledOut := func(p provider.Provider) bool { return !slices.Contains(req.Providers, p) }
		c.Providers = slices.DeleteFunc(slices.Clone(c.Providers), isRuledOut)
		if len(c.Providers) == 0 {
			c.Providers = req.Providers
		}
	}
	return c
}

// peer returns the peer that req dials, and adds it if it is new.
func (r *requireSource) peer(req conn.PathRequest, hasControl bool) (*peer, error) {
	c := r.configFor(req)
	key := peerKey{req.Network, req.Address, c.Source, c.Resolver, c.Class, c.Timeout, hasControl}

	r.mu.Lock()
	defer r.mu.Unlock()
	known, ok := r.peers.Get(key, peerLifetime)
	if ok && slices.Equal(known.providers, c.Providers) && slices.Equal(known.offered, req.Offered) {
		return known, nil
	}
	s, err := c.newSurvey(req.Network, req.Address)
	if err != nil {
		return nil, err
	}
	if err := r.need.Validate(); err != nil {
		return nil, err
	}
	p := &peer{providers: c.Providers, offered: req.Offered, listing: semaphore.NewWeighted(1), survey: s}
	r.peers.Put(key, p)
	return p, nil
}
