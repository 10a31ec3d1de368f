package verbs

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
)

// A LocalProvider connects processes of one host. Its addresses are TCP's, so that it
// reaches whom TCP would, and each of its connections begins as an upgrade does. The dialer
// asks in a request over TCP. The listener rejects that with an offer, which has a
// single-use token, and the dialer claims the offer with a second request.
//
// Connect and Listen take these steps by themselves. With the methods here, a request that
// would be made anyway can do the asking, and a listener of another provider the offering.
type LocalProvider interface {
	Provider

	// Ask returns the text that asks for an offer, wherever it stands in the private data of
	// a request to remote. The error matches ErrNotLocal if remote cannot be on this host.
	Ask(remote netip.AddrPort) (string, error)

	// IsOffer reports whether the outcome of a request is a rejection with an offer.
	IsOffer(outcome error) bool

	// Claim returns a Provider that makes one connection, by the offer in a rejection. local
	// and remote are the addresses of the request that asked.
	Claim(rejection error, local, remote netip.AddrPort) (Provider, error)

	// Offer rejects req with an offer, if req asks for one that can be made. The caller must
	// then call await. Otherwise await is nil, req is unanswered, and err is nil only if
	// req did not ask.
	Offer(req Request) (await AwaitClaim, err error)
}

// An AwaitClaim waits for the request that claims an offer, and closes the offer. That
// request has the addresses of the one that asked.
type AwaitClaim func(context.Context) (Request, error)

// A RelayedRequest is a Request that can tell whether its addresses are its socket's own.
type RelayedRequest interface {
	// Relayed reports whether they may be what a proxy has said.
	Relayed() bool
}

// ErrNotLocal is the ErrNoDevice of a LocalProvider for an address of another host.
var ErrNotLocal = fmt.Errorf("%w: shared memory reaches only this network namespace, or a peer that shares shm.Config.Dir",
	ErrNoDevice)

// ErrNoOffer is why a LocalProvider is not used when the listener has made no offer.
var ErrNoOffer = errors.New("the listener did not offer shared memory: it is another program or an earlier " +
	"release, its settings or its sandbox rule that out, or the way to it is not direct")

// OnlyLocalData is the private data with which a LocalProvider's own listener rejects a request
// that it cannot make an offer to. A stream's dialer reads it as the refusal with code 10.
const OnlyLocalData = "RDMC\x01\x0ardmaconn: shared memory only"
