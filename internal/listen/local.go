package listen

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// This file offers Config.Local in answer to the requests that ask for it. The request that
// claims an offer is then served as any other.

var errNoLocal = errors.New("the listener's network, Backend or Providers leave out shared memory")

// withLocalPort returns cfg.Providers, with cfg.Local added if it has to open the TCP port
// itself. Dialers ask in an iWARP request, so any provider of that network will do instead.
func (cfg *Config) withLocalPort() []verbs.Provider {
	hearsDialers := func(p verbs.Provider) bool { return p.Network() == "iwarp" }
	if cfg.Local == nil || slices.ContainsFunc(cfg.Providers, hearsDialers) {
		return cfg.Providers
	}
	return append(slices.Clip(cfg.Providers), cfg.Local)
}

// offerLocal answers req with an offer, if it asks for one that can be made, and returns the
// function that waits for the claim. If it returns nil, req is unanswered and why may say why.
func (cfg *Config) offerLocal(req verbs.Request) (await verbs.AwaitClaim, why error) {
	if cfg.Local == nil {
		return nil, errNoLocal
	}
	return cfg.Local.Offer(req)
}

// refuseOffer rejects a request that does nothing but ask for an offer. No application should
// see it, since its private data is not the dialer's.
func (cfg *Config) refuseOffer(p verbs.Provider, req verbs.Request, why error) {
	if verbs.LacksRoom(why) {
		_ = req.Reject([]byte(verbs.BusyData)) // the peer may have gone
	} else {
		refuse(req, nil)
	}
	_, remote := req.Addrs()
	cfg.reportFailure(p, remote, cmp.Or(why, verbs.ErrProtocol))
}

// awaitClaim returns the request that claims an offer made to remote, or nil if none comes.
func (cfg *Config) awaitClaim(ctx context.Context, await verbs.AwaitClaim, remote netip.AddrPort) verbs.Request {
	waitCtx, cancel := context.WithTimeout(ctx, cfg.Options.Timeout())
	defer cancel()
	claim, err := await(waitCtx)
	if err != nil && ctx.Err() == nil {
		cfg.reportFailure(cfg.Local, remote, err)
	}
	return claim
}
