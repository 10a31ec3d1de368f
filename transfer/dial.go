package transfer

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
	"github.com/rdmaconn/rdmaconn/internal/protocol/transfer"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A dialer implements transfer.Dialer.
type dialer struct {
	filter  dial.Filter
	listing pathsel.Config
	need    qos.Requirements
	options verbs.Options
}

func newDialer(filter dial.Filter, cfg Config, options verbs.Options) *dialer {
	d := &dialer{filter: filter, need: cfg.Need, options: options}
	d.need.Prefer.Stripe = true
	d.listing = pathsel.Config{
		Providers: cfg.Providers,
		Class:     cfg.Need.Class,
		Labels:    cfg.Labels,
		Figures:   cfg.Figures,
		Timeout:   min(max(options.Timeout()/4, 10*time.Millisecond), 2*time.Second),
	}
	if cfg.Need.MinBandwidth > 0 {
		d.listing.Probe = pathsel.ProbeUnknownBandwidth
	}
	return d
}

// Paths prefers shared memory, which has no part that could fail by itself.
func (d *dialer) Paths(ctx context.Context, to transfer.Target) ([]provider.Path, error) {
	addrs := to.Addrs()
	if local := d.filter.Local(d.listing.Providers); local != nil && d.need.Survive == "" {
		onHost := slices.DeleteFunc(slices.Clone(addrs), func(addr netip.AddrPort) bool {
			_, err := local.Ask(addr)
			return err != nil
		})
		if len(onHost) > 0 {
			paths, err := d.choose(ctx, local.Network()+string(d.filter.Family()), to.Node, onHost)
			if err == nil {
				return paths[:1], nil
			}
		}
	}
	return d.choose(ctx, d.filter.Network, to.Node, addrs)
}

// choose selects among the paths to addrs that lead to the given node. A private address may well
// lead elsewhere.
func (d *dialer) choose(
	ctx context.Context, network string, node uint64, addrs []netip.AddrPort,
) ([]provider.Path, error) {
	family := dial.Filter{Network: network}.Family()
	first := max(slices.IndexFunc(addrs, func(a netip.AddrPort) bool { return family.Has(a.Addr()) }), 0)
	listing := d.listing
	for _, a := range addrs {
		if a != addrs[first] && family.Has(a.Addr()) {
			listing.Addrs = append(listing.Addrs, a.Addr())
		}
	}
	paths, err := listing.Enumerate(ctx, network, addrs[first].String())
	if err != nil {
		return nil, errors.Unwrap(err) // the caller adds an OpError of its own
	}
	isThere := func(p provider.Path) bool { return p.Listener == node }
	if slices.ContainsFunc(paths, isThere) {
		return pathsel.Select(slices.DeleteFunc(paths, func(p provider.Path) bool { return !isThere(p) }), d.need)
	}
	// Only the addresses at which nobody has answered can say why the owner is not reached.
	answered := make(map[netip.AddrPort]bool)
	for _, p := range paths {
		answered[p.Remote] = answered[p.Remote] || p.Listener != 0
	}
	paths = slices.DeleteFunc(paths, func(p provider.Path) bool {
		return answered[p.Remote] || !slices.Contains(addrs, p.Remote)
	})
	if len(paths) == 0 {
		return nil, transfer.ErrOwnerGone
	}
	return pathsel.Select(paths, d.need)
}

func (d *dialer) DialStream(
	ctx context.Context, to transfer.Target, paths []provider.Path, changed func(),
) (transfer.Stream, error) {
	plan := func(ctx context.Context, req dial.PathRequest) (_ dial.PathPlan, err error) {
		chosen := paths
		if req.Redial {
			chosen, err = d.Paths(ctx, to)
		}
		several := len(chosen) > 1
		return dial.PathPlan{Paths: chosen, Together: several, Survive: d.need.Survive.And(), Class: d.need.Class}, err
	}
	c, _, err := dial.Stream(ctx, dial.Config{
		Filter:    d.filter,
		Address:   cmp.Or(paths[0].Target, paths[0].Remote.String()),
		Providers: d.listing.Providers,
		Options:   d.options,
		MaxWindow: controlWindow,
		Paths:     plan,
		Tracer:    dial.NoTracer{Notify: func(multipath.Event) { changed() }},
	})
	return controlStream(c), publicError(err)
}

func (d *dialer) DialRail(ctx context.Context, path provider.Path, open transfer.OpenFunc) (verbs.QP, error) {
	return dial.Along(ctx, path, d.options, open)
}

func controlStream(c dial.Conn) transfer.Stream {
	return transfer.Stream{Single: c.Single, Multi: c.Multi}
}

// publicError converts an error of package dial or listen to the type that callers can match.
func publicError(err error) error {
	attempts, ok := err.(dial.AttemptsError) //nolint:errorlint // it is never wrapped
	if !ok {
		return err
	}
	public := new(conn.AttemptsError)
	for _, a := range attempts {
		public.Attempts = append(public.Attempts, conn.Attempt(a))
	}
	return public
}
