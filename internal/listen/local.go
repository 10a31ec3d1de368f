package listen

import (
	"context"
	"net/netip"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// offerLocal answers req with an offer of the local provider, if it asks for one that can be
// made. Otherwise it returns nil, and req is served where it is.
func (s *requestServer) offerLocal(req verbs.Request) verbs.AwaitClaim {
	if s.config.Local == nil {
		return nil
	}
	await, _ := s.config.Local.Offer(req) // the dialer's Info says that there was none
	return await
}

// serveClaim passes on the request that claims an offer made to remote.
func (s *requestServer) serveClaim(ctx context.Context, await verbs.AwaitClaim, remote netip.AddrPort) {
	waitCtx, cancel := context.WithTimeout(ctx, s.config.Options.Timeout())
	defer cancel()
	claim, err := await(waitCtx)
	switch {
	case err == nil:
		s.handle(ctx, s.config.Local, claim)
	case ctx.Err() == nil:
		s.config.reportFailure(s.config.Local, remote, err)
	}
}
