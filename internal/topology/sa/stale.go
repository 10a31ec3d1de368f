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
	// evidenceLifetime bounds how long a trap or a listing makes Check refuse a
	// path, in case the trap that reported the path's return was lost.
	evidenceLifetime = 5 * time.Minute
	// maxAddrs bounds the IP addresses that are remembered for one GID.
	maxAddrs = 64
)

// A subnetState is what the client has learned that outlasts its cache. Client.mu
// guards it.
type subnetState struct {
	listings map[listingKey]*listing
	// downSince holds, by GID, when ports were reported out of service.
	downSince map[netip.Addr]time.Time
	// portChanges holds, by GID, the changes that watchers get when a port goes down
	// or comes up. There is one for each of the port's known IP addresses.
	portChanges map[netip.Addr][]verbs.Change
	// switchGUIDs holds, by LID, the switches that routes have crossed.
	switchGUIDs map[uint16]uint64
}

type listingKey struct {
	source, destination netip.Addr
	qosClass            uint16
}

func (q Query) key() listingKey { return listingKey{q.Source, q.Destination, q.QoSClass} }

// A listing summarizes the paths that were last listed between two ports.
type listing struct {
	query Query
	// forward is keyed by destination LID, and back by source LID. A route that
	// is unknown is nil.
	forward, back map[uint16][]provider.Hop
	// complete means that there are no other LIDs.
	complete bool
	// rerouted means that the routes have changed before. They may then change back,
	// after a trap from a switch that they no longer cross.
	rerouted bool
	// suspect means that a trap has come that may concern these paths.
	suspect bool
	// listedAt is when the paths were listed. It is zero if Check must ignore them.
	listedAt time.Time
	usedAt   time.Time
}

// putBounded adds to a map. If that has maxRemembered entries, it drops one at random.
func putBounded[K comparable, V any](m map[K]V, key K, value V) {
	if _, ok := m[key]; !ok && len(m) >= maxRemembered {
		for victim := range m {
			delete(m, victim)
			break
		}
	}
	m[key] = value
}

// recordAddrs notes that base's IP addresses belong to q's GIDs, so that watchers
// can be told of those ports by address. It returns the cache's epoch.
func (c *Client) recordAddrs(base provider.Path, q Query) (epoch uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	record := func(gid netip.Addr, change verbs.Change) {
		known := c.portChanges[gid]
		if !change.Addr.IsValid() || slices.Contains(known, change) {
			return
		}
		newest := known[max(0, len(known)-maxAddrs+1):]
		putBounded(c.portChanges, gid, append(newest, change))
	}
	record(q.Source, verbs.Change{Kind: verbs.LinkChanged, Interface: base.Interface, Addr: base.Local})
	record(q.Destination, verbs.Change{Kind: verbs.NeighbourChanged, Addr: base.Remote.Addr()})
	return c.epoch
}

// confirmPath records that the SA has the path r, and forgets whatever says that it
// does not. epoch is the cache's from before r was asked for.
func (c *Client) confirmPath(q Query, r samad.PathRecord, epoch uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if epoch == c.epoch {
		delete(c.downSince, q.Source)
		delete(c.downSince, q.Destination)
	}
	if l := c.listings[q.key()]; l != nil && !l.has(r.SLID, r.DLID) {
		delete(c.listings, q.key())
	}
}

// storeListing keeps a summary of paths for Check. epoch is the cache's from before
// they were asked for. It reports whether the cache has not been flushed since.
func (c *Client) storeListing(q Query, paths []provider.Path, complete bool, epoch uint64) bool {
	l := &listing{
		query:    q,
		complete: complete,
		listedAt: time.Now(),
		usedAt:   time.Now(),
		forward:  map[uint16][]provider.Hop{},
		back:     map[uint16][]provider.Hop{},
	}
	for _, p := range paths {
		l.addRoutes(p.InfiniBand)
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	current := epoch == c.epoch
	if current && len(paths) > 0 {
		delete(c.downSince, q.Source)
		delete(c.downSince, q.Destination)
	}
	l.suspect = !current
	if old := c.listings[q.key()]; old != nil {
		l.suspect = l.suspect || old.suspect
		l.rerouted = old.rerouted || !sameRoutes(old.forward, l.forward) || !sameRoutes(old.back, l.back)
	}
	putBounded(c.listings, q.key(), l)
	return current
}

// addRoutes adds a path's routes, unless they are known already.
func (l *listing) addRoutes(ib *provider.InfiniBandPath) {
	if l.forward[ib.DestinationLID] == nil {
		l.forward[ib.DestinationLID] = slices.Clone(ib.Forward)
	}
	if l.back[ib.SourceLID] == nil {
		l.back[ib.SourceLID] = slices.Clone(ib.Return)
	}
}

// invalidate makes Check ignore l until it has been listed again.
func (l *listing) invalidate() {
	l.listedAt = time.Time{}
	l.suspect = true
}

// has reports whether both LIDs were listed.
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

// routesDiffer reports whether two routes are both known, and are not the same.
func routesDiffer(a, b []provider.Hop) bool {
	return a != nil && b != nil && !slices.EqualFunc(a, b, func(x, y provider.Hop) bool {
		return x.GUID == y.GUID && x.In == y.In && x.Out == y.Out
	})
}

// sameRoutes reports whether a and b have the same LIDs, and no route is known to differ.
func sameRoutes(a, b map[uint16][]provider.Hop) bool {
	for lid, hops := range a {
		if other, ok := b[lid]; !ok || routesDiffer(hops, other) {
			return false
		}
	}
	return len(a) == len(b)
}

// Check returns verbs.ErrStalePath if p is known not to exist as it was listed:
// one of its ports is out of service, its LIDs are no longer the ports', or it
// has been rerouted. It uses only traps and earlier answers, and sends nothing.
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
		if at, ok := c.downSince[gid]; ok && time.Since(at) < evidenceLifetime {
			return stale("the port with GID %v is out of service", gid)
		}
	}

	l := c.listings[listingKey{ib.SourceGID, ib.DestinationGID, ib.QoSClass}]
	if l == nil {
		return nil
	}
	l.usedAt = time.Now()
	life := evidenceLifetime
	if c.trapErr != nil {
		life = cacheLifetime // no trap would say that the listing is out of date
	}
	const partitionMask = 0x7fff // without the bit for full membership
	key := l.query.PartitionKey
	otherPartition := key != 0 && (key^ib.PartitionKey)&partitionMask != 0
	if otherPartition || time.Since(l.listedAt) >= life {
		return nil
	}
	switch {
	case l.complete && !l.has(ib.SourceLID, ib.DestinationLID):
		return stale("LIDs %d and %d no longer join GID %v to %v",
			ib.SourceLID, ib.DestinationLID, ib.SourceGID, ib.DestinationGID)
	case routesDiffer(ib.Forward, l.forward[ib.DestinationLID]):
		return stale("the route to LID %d has changed", ib.DestinationLID)
	case routesDiffer(ib.Return, l.back[ib.SourceLID]):
		return stale("the route back to LID %d has changed", ib.SourceLID)
	}
	return nil
}
