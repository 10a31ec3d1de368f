package dial

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/protocol/upgrade"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// This file has what is particular to the dial that claims an offer of an upgrade.

var errOtherListener = fmt.Errorf("%w: another listener has the offered address, and does not know the token",
	verbs.ErrProtocol)

// A claim is an offer that a dial is to take.
type claim struct {
	token     upgrade.Token
	port      uint16
	addresses []upgrade.Address // those that may be followed; never empty
	first     verbs.Info        // the first connection's
	// answered stands for the first connection, which shows that the host is up.
	answered refusal
}

// offers reports whether remote was offered for adapters such as p.
func (c *claim) offers(p verbs.Provider, remote netip.AddrPort) bool {
	offered := slices.Contains(c.addresses, upgrade.Address{Network: p.Network(), Addr: remote.Addr()})
	return offered && remote.Port() == c.port && isAdapter(p)
}

// addrsOf returns the distinct addresses of an offer, without their networks.
func addrsOf(offered []upgrade.Address) []netip.Addr {
	var addrs []netip.Addr
	for _, a := range offered {
		if !slices.Contains(addrs, a.Addr) {
			addrs = append(addrs, a.Addr)
		}
	}
	return addrs
}

// listOffered makes a candidate of each pair of an adapter and an offered address. It
// leaves out those that have failed recently, since the first connection is known to work.
func (d *dialer) listOffered(providers []verbs.Provider) error {
	var skipped AttemptsError
	for _, p := range providers {
		for _, a := range d.claim.addresses {
			c := candidate{provider: p, remote: netip.AddrPortFrom(a.Addr, d.claim.port)}
			if !d.claim.offers(p, c.remote) {
				continue
			}
			c.err = d.recentFailure(&c)
			if c.err != nil {
				skipped = append(skipped, c.attempt())
			} else {
				d.candidates = append(d.candidates, c)
			}
		}
	}
	d.skipped = skipped
	switch {
	case len(d.candidates) > 0:
		d.orderCandidates()
		return nil
	case len(skipped) > 0:
		return skipped
	}
	return fmt.Errorf("%w of the dialer's is on a network that the listener offered", verbs.ErrNoDevice)
}

// claimFailed remembers the candidates that did not work, and returns the claim's error.
func (d *dialer) claimFailed(err error) error {
	for i := range d.candidates {
		if c := &d.candidates[i]; c.doesNotWork && d.remembers() {
			d.rememberFailure(c, c.err)
		}
	}
	if attempts, ok := errors.AsType[AttemptsError](err); ok {
		return slices.Concat(attempts, d.skipped)
	}
	return err
}

// askPaths calls d.Paths. For a claim, it holds the plan to the offered addresses.
func (d *dialer) askPaths(ctx context.Context, req PathRequest) (PathPlan, error) {
	c := d.claim
	if c == nil {
		return d.callPaths(ctx, req)
	}
	req.Address = netip.AddrPortFrom(c.addresses[0].Addr, c.port).String()
	req.Offered = addrsOf(c.addresses)
	req.Providers = slices.DeleteFunc(slices.Clone(req.Providers), func(p provider.Provider) bool {
		return p.Backend() == provider.Software
	})
	plan, err := d.callPaths(ctx, req)
	if err != nil {
		return PathPlan{}, err
	}
	for _, path := range plan.Paths {
		if p, ok := path.Provider.(verbs.Provider); ok && !c.offers(p, path.Remote) {
			return PathPlan{}, fmt.Errorf("the path %v was not offered", path)
		}
	}
	return plan, nil
}

// dialStream makes one attempt at a stream, with the handshake that the dial's part in an
// upgrade calls for.
func (d *dialer) dialStream(
	ctx context.Context, p verbs.Provider, path provider.Path, cfg stream.Config,
) (*stream.Conn, error) {
	switch {
	case d.asks != nil && isOverTCP(p):
		request := d.asks.Extension()
		cfg.Extension.Kind, cfg.Extension.Token = request.Kind, request.Token
	case d.claim != nil && !cfg.Extension.Claim:
		cfg.Extension = d.claim.token.Claim()
	}
	s, err := stream.Dial(ctx, p, path, cfg)
	if err == nil && cfg.Extension.Claim && !s.Peer().Extension.Claim {
		s.Abort()
		return nil, verbs.AtStage(verbs.StageConnect, errOtherListener)
	}
	return s, err
}
