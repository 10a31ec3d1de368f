package dial

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// This file moves a stream to a verbs.LocalProvider, if its listener is on this host.
//
// The request of software iWARP asks for that, so a listener that cannot offer it costs
// nothing. Where an adapter would go first, the local provider is a candidate of its own.

// The reasons why a local provider was not asked for.
var (
	errLocalWithPaths = fmt.Errorf("%w, since Paths is set", errNotTried)
	errLocalWithPlain = fmt.Errorf("%w, since the server speaks no RDMA", errNotTried)
)

func isLocal(p provider.Provider) bool {
	_, ok := p.(verbs.LocalProvider)
	return ok
}

// Local returns the local provider that Apply leaves out of given, or nil.
func (f Filter) Local(given []provider.Provider) verbs.LocalProvider {
	i := slices.IndexFunc(given, func(p provider.Provider) bool { return isLocal(p) && f.Admits(p) })
	if i < 0 || !f.admitsOthers(given) {
		return nil
	}
	return given[i].(verbs.LocalProvider)
}

// admitsOthers reports whether f admits a provider that is not local.
func (f Filter) admitsOthers(given []provider.Provider) bool {
	return slices.ContainsFunc(given, func(p provider.Provider) bool { return p != nil && !isLocal(p) && f.Admits(p) })
}

// listLocal adds a candidate for each of remotes that is on this host and has an adapter.
func (d *dialer) listLocal(ctx context.Context, providers []verbs.Provider, remotes []netip.AddrPort) {
	if d.local == nil {
		return
	}
	for _, remote := range remotes {
		hasRoute := func(p verbs.Provider) bool {
			if !isAdapter(p) {
				return false
			}
			_, err := p.Route(ctx, d.query(remote))
			return err == nil
		}
		if _, err := d.local.Ask(remote); err == nil && slices.ContainsFunc(providers, hasRoute) {
			d.candidates = append(d.candidates, candidate{provider: d.local, remote: remote})
		}
	}
	if len(d.candidates) > 0 {
		d.local = nil // no other candidate has to ask
	}
}

// A localStream is a stream whose dial may have asked for the local provider.
type localStream struct {
	*stream.Conn
	// unused, if it has a provider, is the one of the two that the stream is not on.
	unused Attempt
}

// dialLocalStream is dialStream, except that it moves to the local provider if it can.
func (d *dialer) dialLocalStream(
	ctx context.Context, p verbs.Provider, path provider.Path, cfg stream.Config,
) (localStream, error) {
	unused := Attempt{Addr: path.Remote}
	if d.local != nil && isOverTCP(p) {
		s, why, err := d.tryLocal(ctx, p, path, cfg)
		switch {
		case err != nil:
			return localStream{}, err
		case why == nil:
			return localStream{s, Attempt{Provider: p, Addr: path.Remote, Err: errMoved}}, nil
		case !errors.Is(why, verbs.ErrNotLocal):
			unused.Provider, unused.Err = d.local, why
		}
		if s != nil {
			return localStream{s, unused}, nil
		}
	}
	s, err := d.dialStream(ctx, p, path, cfg)
	return localStream{s, unused}, err
}

// tryLocal asks for the local provider in a request on p, and claims the offer. why is the
// reason if s is not on that provider. If s and err are both nil, p has to be dialed afresh.
func (d *dialer) tryLocal(
	ctx context.Context, p verbs.Provider, path provider.Path, cfg stream.Config,
) (s *stream.Conn, why, err error) {
	local := &candidate{provider: d.local, remote: path.Remote}
	text, why := d.local.Ask(path.Remote)
	if why == nil {
		why = d.recentFailure(local)
	}
	if why != nil {
		return nil, why, nil
	}

	var source netip.AddrPort
	asking := cfg
	asking.Extension.Data = text
	asking.PortOpen = func(addr netip.AddrPort) {
		source = addr
		cfg.PortOpen(addr)
	}
	asking.Trace = hideOffers(cfg.Trace, d.local)
	s, err = d.dialStream(ctx, p, path, asking)
	if !d.local.IsOffer(err) {
		return s, verbs.ErrNoOffer, err
	}

	claimer, why := d.local.Claim(err, source, path.Remote)
	if why == nil {
		cfg.Trace = d.Tracer.Stages(d.local, path.Remote)
		s, why = stream.Dial(ctx, claimer, path, cfg)
	}
	if why == nil || ctx.Err() != nil || errors.Is(why, verbs.ErrBusy) {
		return s, nil, why
	}
	d.Tracer.AttemptFailed(Attempt{Provider: d.local, Addr: path.Remote, Err: why})
	// A refusal or a shortage says nothing of the next dial.
	if d.remembers() && !errors.Is(why, syscall.ECONNREFUSED) && verbs.DescriptorShortage(why) == nil {
		d.rememberFailure(local, why)
	}
	return nil, why, nil
}

// hideOffers returns a Trace to which a rejection with an offer is no failure.
func hideOffers(trace verbs.Trace, local verbs.LocalProvider) verbs.Trace {
	return func(stage verbs.Stage) func(error) {
		done := trace(stage)
		return func(err error) {
			if local.IsOffer(err) {
				err = nil
			}
			done(err)
		}
	}
}

// explainNotLocal adds to the outcome of a stream to this host why it did not ask for the
// local provider, if it did not.
func (c *Config) explainNotLocal(conn Conn, outcome *Outcome) {
	local := c.Local(c.Providers)
	why := errLocalWithPaths
	switch {
	case local == nil:
		return
	case conn.Plain != nil:
		why = errLocalWithPlain
	case c.Paths == nil:
		return
	}
	if _, err := local.Ask(outcome.Reached); err == nil {
		outcome.Others = append(slices.Clip(outcome.Others), Attempt{Provider: local, Addr: outcome.Reached, Err: why})
	}
}
