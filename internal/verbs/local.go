package verbs

import (
	"bytes"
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

// AskTag begins the text that LocalProvider.Ask returns.
const AskTag = "rdmaconn-shm "

// OnlyAsksForOffer reports whether req comes from a LocalProvider's Connect, and so is of no
// use to its dialer unless it gets an offer.
func OnlyAsksForOffer(req Request) bool {
	return bytes.HasPrefix(req.Params().PrivateData, []byte(AskTag))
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
var ErrNotLocal = fmt.Errorf(
	"%w: shared memory reaches only this network namespace, or a peer that shares shm.Config.Dir", ErrNoDevice)

// ErrNoOffer is why a LocalProvider is not used when the listener has made no offer.
var ErrNoOffer = errors.New("the listener did not offer shared memory: it is another program or an earlier " +
	"release, its settings or its sandbox rule that out, or the way to it is not direct and it cannot use " +
	"the same shm.Config.Dir")

// ErrOnlyLocal is why a listener on the network "shm" refuses any other request.
var ErrOnlyLocal = errors.New("the listener serves only shared memory, to direct dials from its own host")

// OnlyLocalData is the private data with which a LocalProvider's own listener rejects a request
// that it cannot make an offer to. A stream's dialer reads it as the refusal with code 10.
const OnlyLocalData = "RDMC\x01\x0ardmaconn: shared memory only"

// ExplainOnlyLocal makes err match ErrNoListener if it is a rejection with OnlyLocalData,
// which the peer's application did not send.
func ExplainOnlyLocal(err error) error {
	if reject, ok := errors.AsType[*RejectError](err); !ok || string(reject.Data) != OnlyLocalData {
		return err
	}
	return ExplainRefusal(&RejectError{Reason: RejectNoListener}, ErrOnlyLocal.Error()+` on the network "shm"`)
}
