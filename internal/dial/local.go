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

// This file puts a stream on a verbs.LocalProvider, if its listener is on this host.
//
// Usually the request of software iWARP asks for an offer, so that a listener which cannot
// make one costs nothing. If that request would not be the first, the local provider is a
// candidate of its own, ahead of all the others.

// errMovedToLocal is the reason why the provider that asked for an offer is not in use.
var errMovedToLocal = errors.New("it reached the listener, which offered shared memory")

// The reasons why no offer was asked for.
var (
	errLocalWithPaths = fmt.Errorf("%w, since Paths is set", errNotTried)
	errLocalWithPlain = fmt.Errorf("%w, since the server speaks no RDMA", errNotTried)
	errLocalNeedsTCP  = fmt.Errorf("%w, since %v", errNotTried, errNotOverTCP) //nolint:errorlint // only text
)

func isLocal(p provider.Provider) bool {
	_, ok := p.(verbs.LocalProvider)
	return ok
}

// isOnLocal reports whether c is a stream on a local provider.
func (c Conn) isOnLocal() bool { return c.Single != nil && isLocal(c.Single.Info().Path.Provider) }

// listLocal makes the local provider a candidate, unless the first request to this host will
// be over TCP and can ask for an offer.
func (d *dialer) listLocal(ctx context.Context, providers []verbs.Provider, remotes []netip.AddrPort) {
	if d.local == nil {
		return
	}
	onHost := slices.DeleteFunc(slices.Clone(remotes), func(remote netip.AddrPort) bool {
		return !mayBeLocal(d.local, remote)
	})
	hasAdapter := func(remote netip.AddrPort) bool { return d.hasAdapterFor(ctx, providers, remote) }
	if slices.ContainsFunc(providers, isOverTCP) && !slices.ContainsFunc(onHost, hasAdapter) {
		return
	}
	for _, remote := range onHost {
		d.candidates = append(d.candidates, candidate{provider: d.local, remote: remote})
	}
	d.local = nil // no other candidate has to ask
}

// mayBeLocal reports whether a listener at remote could make an offer that local can take.
func mayBeLocal(local verbs.LocalProvider, remote netip.AddrPort) bool {
	_, err := local.Ask(remote)
	return !errors.Is(err, verbs.ErrNotLocal)
}

// mayShareMemory reports whether the dial has a local provider that may reach remote.
func (c *Config) mayShareMemory(remote netip.AddrPort) bool {
	local := c.Local(c.Providers)
	return local != nil && mayBeLocal(local, remote)
}

// hasAdapterFor reports whether an adapter among providers has a route to remote.
func (d *dialer) hasAdapterFor(ctx context.Context, providers []verbs.Provider, remote netip.AddrPort) bool {
	return slices.ContainsFunc(providers, func(p verbs.Provider) bool {
		if !isAdapter(p) {
			return false
		}
		_, err := p.Route(ctx, d.query(remote))
		return err == nil
	})
}

// A singleStream is the result of an attempt at a stream over one path.
type singleStream struct {
	*stream.Conn
	// unused is zero unless the attempt could have ended on its own provider or on the local
	// one. It says why the stream is not on the other.
	unused Attempt
}

// dialPreferringLocal is like dialStream, but moves to the local provider if it can.
func (d *dialer) dialPreferringLocal(
	ctx context.Context, p verbs.Provider, path provider.Path, cfg stream.Config,
) (singleStream, error) {
	remote := path.Remote
	dialWithoutAsking := func(unused Attempt) (singleStream, error) {
		s, err := d.dialStream(ctx, p, path, cfg)
		return singleStream{s, unused}, err
	}
	if d.local == nil || !isOverTCP(p) {
		return dialWithoutAsking(Attempt{})
	}
	text, err := d.local.Ask(remote)
	if errors.Is(err, verbs.ErrNotLocal) {
		return dialWithoutAsking(Attempt{})
	}
	local := candidate{provider: d.local, remote: remote, err: err}
	if local.err == nil {
		local.err = d.recentFailure(&local)
	}
	if local.err != nil {
		return dialWithoutAsking(local.attempt())
	}

	var source netip.AddrPort
	s, answer := d.dialStream(ctx, p, path, d.askingConfig(cfg, text, &source))
	if !d.local.IsOffer(answer) {
		local.err = verbs.ErrNoOffer
		return singleStream{s, local.attempt()}, answer
	}

	s, err = d.claimLocal(ctx, answer, source, path, cfg)
	switch {
	case err == nil:
		return singleStream{s, Attempt{Provider: p, Addr: remote, Err: errMovedToLocal}}, nil
	case ctx.Err() != nil, errors.Is(err, verbs.ErrBusy):
		return singleStream{}, err // a busy listener is no reason to fall back, so the retry asks again
	}
	local.err = err
	d.localFailed(&local)
	return dialWithoutAsking(local.attempt())
}

// askingConfig returns cfg for a request that carries text. Its hooks store the request's own
// address in source, and do not report a rejection with an offer as a failure.
func (d *dialer) askingConfig(cfg stream.Config, text string, source *netip.AddrPort) stream.Config {
	// A queue pair keeps its hooks, so they must not refer to d.
	local, portOpen, trace := d.local, cfg.PortOpen, cfg.Trace
	cfg.Extension.Data = text
	cfg.PortOpen = func(addr netip.AddrPort) {
		*source = addr
		portOpen(addr)
	}
	cfg.Trace = func(stage verbs.Stage) func(error) {
		done := trace(stage)
		return func(err error) {
			if local.IsOffer(err) {
				err = nil
			}
			done(err)
		}
	}
	return cfg
}

// claimLocal opens a stream by the offer in the rejection of a request from source along path.
func (d *dialer) claimLocal(
	ctx context.Context, rejection error, source netip.AddrPort, path provider.Path, cfg stream.Config,
) (*stream.Conn, error) {
	claimer, err := d.local.Claim(rejection, source, path.Remote)
	if err != nil {
		return nil, verbs.AtStage(verbs.StageConnect, err)
	}
	cfg.Trace = d.Tracer.Stages(d.local, path.Remote)
	return stream.Dial(ctx, claimer, path, cfg)
}

// localFailed reports that an offer could not be taken. If the next one is likely to fail
// too, later dials ask for none.
func (d *dialer) localFailed(local *candidate) {
	d.Tracer.AttemptFailed(local.attempt())
	mayPass := errors.Is(local.err, syscall.ECONNREFUSED) || verbs.DescriptorShortage(local.err) != nil
	if d.remembers() && !mayPass {
		d.rememberFailure(local, local.err)
	}
}

// explainNotLocal sees to it that the outcome of a stream to this host says why conn is not
// on the local provider, if it is not.
func (c *Config) explainNotLocal(conn Conn, outcome *Outcome) {
	isExplained := slices.ContainsFunc(outcome.Others, func(a Attempt) bool { return isLocal(a.Provider) })
	if isExplained || conn.isOnLocal() || !c.mayShareMemory(outcome.Reached) {
		return
	}
	unused := Attempt{Provider: c.Local(c.Providers), Addr: outcome.Reached, Err: errLocalNeedsTCP}
	switch {
	case conn.Plain != nil:
		unused.Err = errLocalWithPlain
	case c.Paths != nil:
		unused.Err = errLocalWithPaths
	}
	outcome.Others = append(slices.Clip(outcome.Others), unused)
}
