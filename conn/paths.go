package conn

import (
	"context"
	"net"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A PathSource chooses the paths that a Dialer takes. Package pathsel makes them.
type PathSource interface {
	// Plan is called once for each dial. It is called again if the paths turn out
	// to be stale, and when a multipath connection has lost a path.
	Plan(ctx context.Context, req PathRequest) (PathPlan, error)
}

// A PathRequest describes a dial to a PathSource.
type PathRequest struct {
	// Network and Address are the dial's arguments.
	Network, Address string
	// Providers are the Dialer's, except those that Network or Backend rule out.
	Providers []provider.Provider
	// Source, Resolver, Class and FailureTimeout are the Dialer's.
	Source         netip.Addr
	Resolver       *net.Resolver
	Class          qos.Class
	FailureTimeout time.Duration
	// Redial means that a path has failed or was stale, so that what was learned
	// earlier may be out of date.
	Redial bool
	// Offered is set for an upgrade. It has the offered addresses that the Dialer may follow,
	// and Address has the first. A plan that leads to any other is refused.
	Offered []netip.Addr
}

// A PathPlan is a PathSource's answer.
type PathPlan struct {
	// Paths are in order of preference. Unless Together is set they are
	// alternatives, of which the first to connect is used.
	Paths []provider.Path
	// Together asks for one connection over all of Paths.
	Together bool
	// Survive, if not empty, names the kinds of component whose failure Paths were
	// chosen to survive. The dial then fails if it cannot use them together.
	Survive qos.Domains
	// Stripe asks for data to be spread over Paths. Otherwise one carries the data,
	// and the others are standbys.
	Stripe bool
	// Class, if not the default, replaces the Dialer's.
	Class qos.Class
	// ServiceRate, if not zero, limits the rate of the connection's writes, and
	// separately that of its reads.
	ServiceRate qos.Rate
}

// planFunc adapts source for package dial. It returns nil if source is nil.
func planFunc(source PathSource) func(context.Context, dial.PathRequest) (dial.PathPlan, error) {
	if source == nil {
		return nil
	}
	return func(ctx context.Context, req dial.PathRequest) (dial.PathPlan, error) {
		plan, err := source.Plan(ctx, PathRequest(req))
		return dial.PathPlan(plan), err
	}
}
