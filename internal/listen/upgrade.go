package listen

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/protocol/upgrade"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/liveness"
	"github.com/rdmaconn/rdmaconn/provider"
)

// The reasons why an accepted stream has stayed on its first connection.
const (
	nothingToOffer = "this listener has no adapter's address to offer"
	tooManyOffers  = "too many offers are open"
	offerDeclined  = "the dialer did not take the offer"
)

var errNoConfirmation = fmt.Errorf("%w: it neither took the offer of an upgrade nor declined it", verbs.ErrPeerLost)

// acceptWithOffer is acceptAndQueue for a dialer that has asked for an upgrade.
func (l *StreamListener[C]) acceptWithOffer(
	ctx context.Context, p verbs.Provider, r *streamRequest, asked upgrade.Request,
) error {
	local, remote := r.Addrs()
	// A dialer's handshakes with an adapter take turns, so in a burst its claim comes late.
	offer := upgrade.Offer{Port: l.Addr().Port(), Hold: liveness.StallLimit(r.config.Timeout())}
	offer.MustMove = l.config.TCP.excludes(p)
	if asked.Adapters {
		offer.Addresses = l.adapterAddresses(local.Addr())
	}
	var entry *upgrade.Entry
	r.notUpgraded = nothingToOffer
	if len(offer.Addresses) > 0 {
		entry = l.offers.Add(asked, local, remote)
		r.notUpgraded = tooManyOffers
	}
	if entry == nil && offer.MustMove {
		l.queue.release()
		refuse(r.Request, l.config.exclusion())
		return l.config.exclusion()
	}
	if entry == nil {
		offer.Addresses = nil
		r.config.Extension = offer.Extension(p.Traits().MaxAcceptData)
		return l.acceptAndQueue(ctx, p, r)
	}

	offer.Token = entry.Token
	r.notUpgraded = offerDeclined
	r.config.Extension = offer.Extension(p.Traits().MaxAcceptData)
	r.config.Trace = l.config.Tracer.Stages(p, remote)
	first, err := stream.Accept(ctx, r.Request, r.hello, r.config)
	// The claim needs a place of its own. If offers kept theirs, a backlog full of them
	// would keep out every claim.
	l.queue.release()
	if err != nil {
		entry.Remove()
		return err
	}
	holdCtx, cancel := context.WithTimeoutCause(l.ctx, offer.Hold, errNoConfirmation)
	defer cancel()
	return l.holdFirst(holdCtx, first, entry, r, offer.MustMove)
}

// holdFirst keeps the first connection of an open offer until the dialer commits it or
// ends it. It queues a connection that is committed.
func (l *StreamListener[C]) holdFirst(
	ctx context.Context, first *stream.Conn, entry *upgrade.Entry, r *streamRequest, mustMove bool,
) error {
	err := first.AwaitCommit(ctx)
	claimed := entry.Remove()
	switch {
	case err != nil && claimed:
		first.Abort()
		return nil // the claim's handshake reports its own outcome
	case err != nil:
	case mustMove:
		err = stream.ErrExcluded
	case !entry.Take():
		err = stream.ErrToken
	case !acquire(l.ctx, l.queue.places, r.config.Timeout()):
		err = stream.ErrBacklog
	default:
		l.enqueue(dial.Conn{Single: first}, r)
		return nil
	}
	first.Abort()
	return err
}

// admitClaim checks the token of a request that claims an offer, before anything is
// spent on it.
func (l *StreamListener[C]) admitClaim(r *streamRequest) error {
	entry, err := l.offers.Claim(r.hello.Extension)
	if err != nil {
		return err
	}
	r.claimed = entry
	r.hello.Racing = true // only a commit uses up the token
	r.config.Extension.Claim = true
	return nil
}

// takeOffer uses up the token for conn, which the dialer has committed, and gives conn the
// first connection's addresses. It aborts conn if the token has been used.
func takeOffer(entry *upgrade.Entry, conn *dial.Conn) error {
	if entry.Take() {
		conn.Local, conn.Remote = entry.Local, entry.Remote
		return nil
	}
	if conn.Multi != nil {
		conn.Multi.Abort()
	} else {
		conn.Single.Abort()
	}
	return stream.ErrToken
}

// adapterAddresses lists the addresses to offer to a dialer that has reached the given
// one. IPv4 comes first, because an offer that is too long loses its last addresses.
func (l *StreamListener[C]) adapterAddresses(reached netip.Addr) []upgrade.Address {
	if l.config.Advertise.Off {
		return nil
	}
	var list []upgrade.Address
	for _, b := range l.Bindings() {
		if !servesRDMA(b) || b.Provider.Backend() == provider.Software {
			continue
		}
		// After an error there are fewer addresses, and the first connection still works.
		addrs := []netip.Addr{b.Addr.Addr()}
		if addrs[0].IsUnspecified() {
			addrs, _ = bindableAddrs(b.Provider.(verbs.Provider), addrs[0], l.config.Family, false)
		}
		for _, addr := range addrs {
			if upgrade.Reachable(reached, addr) && l.config.Advertise.allows(addr) {
				list = append(list, upgrade.Address{Network: b.Provider.Network(), Addr: addr})
			}
		}
	}
	slices.SortStableFunc(list, func(a, b upgrade.Address) int { return a.Addr.BitLen() - b.Addr.BitLen() })
	return list
}
