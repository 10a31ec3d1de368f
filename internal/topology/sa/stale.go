package sa

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
	"github.com/rdmaconn/rdmaconn/provider"
)

const (
	// evidenceLifetime bounds how long a path is refused on old evidence, in
	// case the trap that told of its return was lost.
	evidenceLifetime = 5 * time.Minute
	// maxAddrs bounds the IP addresses that are remembered for one GID.
	maxAddrs = 64
)

// knowledge is what the client has learned that outlasts its cache. Client.mu
// guards it.
type knowledge struct {
	listings map[listingKey]*listing
	// down holds when ports were reported out of service.
	down map[netip.Addr]time.Time
	// names holds, for a GID, the changes that tell watchers about its port.
	names map[netip.Addr][]verbs.Change
	// switches holds the GUIDs of the switches that routes have crossed, by LID.
	switches map[uint16]uint64
}

type listingKey struct {
	source, destination netip.Addr
	qosClass            uint16
}

func (q Query) key() listingKey { return listingKey{q.Source, q.Destination, q.QoSClass} }

// A listing sums up the latest paths between two ports.
type listing struct {
	query Query
	// forward is keyed by destination LID, and back by source LID. A route that
	// is unknown is nil.
	forward, back map[uint16][]provider.Hop
	// complete means that there are no other LIDs.
	complete bool
	// moved means that the routes have been seen to change, so that they may
	// change back through switches that they no longer cross.
	moved bool
	// suspect means that a trap has come that may concern these paths.
	suspect       bool
	learned, used time.Time
}

// put adds to a map of bounded size, at the cost of an entry picked at random.
func put[K comparable, V any](m map[K]V, key K, value V) {
	if _, ok := m[key]; !ok && len(m) >= maxRemembered {
		for victim := range m {
			delete(m, victim)
			break
		}
	}
	m[key] = value
}

// Introduce tells the client which IP addresses go with q's GIDs, so that
// watchers hear of their ports by address. Route and Paths do so themselves.
func (c *Client) Introduce(base provider.Path, q Query) { c.introduce(base, q) }

// introduce also returns the cache's epoch.
func (c *Client) introduce(base provider.Path, q Query) uint64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	name := func(gid netip.Addr, change verbs.Change) {
		if known := c.names[gid]; change.Addr.IsValid() && !slices.Contains(known, change) {
			put(c.names, gid, append(known[max(0, len(known)-maxAddrs+1):], change))
		}
	}
	name(q.Source, verbs.Change{Kind: verbs.LinkChanged, Interface: base.Interface, Addr: base.Local})
	name(q.Destination, verbs.Change{Kind: verbs.NeighbourChanged, Addr: base.Remote.Addr()})
	return c.epoch
}

// confirm drops the evidence that a record, asked for in epoch, contradicts.
func (c *Client) confirm(q Query, r samad.PathRecord, epoch uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if epoch == c.epoch {
		delete(c.down, q.Source)
		delete(c.down, q.Destination)
	}
	if l := c.listings[q.key()]; l != nil && !l.has(r.SLID, r.DLID) {
		delete(c.listings, q.key())
	}
}

// remember keeps the gist of paths that were asked for in epoch, and reports
// whether that epoch still lasts.
func (c *Client) remember(q Query, paths []provider.Path, complete bool, epoch uint64) bool {
	l := &listing{
		query: q, complete: complete, learned: time.Now(), used: time.Now(),
		forward: map[uint16][]provider.Hop{}, back: map[uint16][]provider.Hop{},
	}
	for _, p := range paths {
		l.learn(p.InfiniBand)
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	current := epoch == c.epoch
	if current && len(paths) > 0 {
		delete(c.down, q.Source)
		delete(c.down, q.Destination)
	}
	l.suspect = !current
	if old := c.listings[q.key()]; old != nil {
		l.suspect = l.suspect || old.suspect
		l.moved = old.moved || !sameRoutes(old.forward, l.forward) || !sameRoutes(old.back, l.back)
	}
	put(c.listings, q.key(), l)
	return current
}

func (l *listing) learn(ib *provider.InfiniBandPath) {
	if l.forward[ib.DestinationLID] == nil {
		l.forward[ib.DestinationLID] = slices.Clone(ib.Forward)
	}
	if l.back[ib.SourceLID] == nil {
		l.back[ib.SourceLID] = slices.Clone(ib.Return)
	}
}

func (l *listing) has(slid, dlid uint16) bool {
	_, forward := l.forward[dlid]
	_, back := l.back[slid]
	return forward && back
}

// crosses reports whether the listing's routes may pass through a switch.
func (l *listing) crosses(guid uint64) bool {
	for _, routes := range []map[uint16][]provider.Hop{l.forward, l.back} {
		for _, hops := range routes {
			if hops == nil || slices.ContainsFunc(hops, func(h provider.Hop) bool { return h.GUID == guid }) {
				return true
			}
		}
	}
	return len(l.forward) == 0
}

// differ reports whether two routes are known not to be the same.
func differ(a, b []provider.Hop) bool {
	return a != nil && b != nil && !slices.EqualFunc(a, b, func(x, y provider.Hop) bool {
		return x.GUID == y.GUID && x.In == y.In && x.Out == y.Out
	})
}

func sameRoutes(a, b map[uint16][]provider.Hop) bool {
	for lid, hops := range a {
		if other, ok := b[lid]; !ok || differ(hops, other) {
			return false
		}
	}
	return len(a) == len(b)
}

// Check returns verbs.ErrStalePath if p is known not to exist as it was listed:
// one of its ports is out of service, its LIDs are no longer the ports', or it
// has been rerouted. It goes by traps and earlier answers, and sends nothing.
func (c *Client) Check(p provider.Path) error {
	ib := p.InfiniBand
	if ib == nil {
		return nil
	}
	stale := func(format string, args ...any) error {
		return fmt.Errorf("%w: %s; list the paths again", verbs.ErrStalePath, fmt.Sprintf(format, args...))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, gid := range []netip.Addr{ib.SourceGID, ib.DestinationGID} {
		if at, ok := c.down[gid]; ok && time.Since(at) < evidenceLifetime {
			return stale("the port with GID %v is out of service", gid)
		}
	}

	l := c.listings[listingKey{ib.SourceGID, ib.DestinationGID, ib.QoSClass}]
	if l == nil {
		return nil
	}
	l.used = time.Now()
	life := evidenceLifetime
	if c.deaf != nil {
		life = lifetime
	}
	const partition = 0x7fff // without the bit for full membership
	switch key := l.query.PartitionKey; {
	case time.Since(l.learned) >= life, key != 0 && (key^ib.PartitionKey)&partition != 0:
	case l.complete && !l.has(ib.SourceLID, ib.DestinationLID):
		return stale("LIDs %d and %d no longer join GID %v to %v", ib.SourceLID, ib.DestinationLID, ib.SourceGID, ib.DestinationGID)
	case differ(ib.Forward, l.forward[ib.DestinationLID]):
		return stale("the route to LID %d has changed", ib.DestinationLID)
	case differ(ib.Return, l.back[ib.SourceLID]):
		return stale("the route back to LID %d has changed", ib.SourceLID)
	}
	return nil
}
