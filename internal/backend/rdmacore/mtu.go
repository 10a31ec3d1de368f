package rdmacore

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/cache"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
)

// On RoCE, Linux uses the dialer's MTU at both ends, whatever the listener's interface
// carries. So a listener rejects a request whose MTU is too large and names its own, and
// the dialer tries again with that. docs/wire.md has the format.

// peerMTUMaxAge is how long dials use the MTU that a listener named.
const peerMTUMaxAge = time.Minute

// peerMTUs holds the MTUs that listeners have named, by their addresses.
var peerMTUs cache.Cache[netip.Addr, mad.MTU]

// mtuError is for a request whose MTU is larger than the listener's.
func mtuError(asked, supported int) error {
	return fmt.Errorf("%w: the dialer's is %d, and the listener's %d",
		&verbs.RejectError{Reason: mad.RejectMTU}, asked, supported)
}

// learnPeerMTU returns a transient error if err rejects a request for its MTU, and has
// later dials to peer ask for less. It returns any other error as it is.
func learnPeerMTU(err error, peer netip.Addr, asked int) error {
	reject, ok := errors.AsType[*verbs.RejectError](err)
	if !ok {
		return err
	}
	supported, named := verbs.ParseMTUData(reject.Data)
	if !named && reject.Reason == mad.RejectMTU {
		supported = asked / 2 // librdmacm does not pass on the MTU in such a rejection
	}
	limit := mad.MTUWithin(supported)
	switch {
	case limit == 0 || supported >= asked:
		return err
	case named:
		err = mtuError(asked, supported)
	}
	peerMTUs.Put(peer, limit)
	return verbs.Transient(err)
}
