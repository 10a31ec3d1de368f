package multipath

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/eventqueue"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// watches has one subscription to each provider's network changes. All connections
// share it, because a provider may open sockets for each subscription.
var watches struct {
	mu         sync.Mutex
	byProvider map[verbs.Provider]*watch
}

// A watch is the subscription to one provider.
type watch struct {
	conns map[*Conn]struct{} // guarded by watches.mu
	stop  func()             // nil until the subscription has been made, and if that failed
	// changes are passed on by one goroutine, so that the provider does not wait for
	// the connections' locks.
	changes *eventqueue.Queue[verbs.Change]
}

// watchProvider passes the network changes of a provider to c, until c ends. Without
// them c is only slower to notice a failure, so a provider that cannot be watched is
// not an error. It is called without c.mu.
func (c *Conn) watchProvider(public provider.Provider) {
	p, ok := public.(verbs.Provider)
	if !ok {
		return
	}
	watches.mu.Lock()
	w, subscribed := watches.byProvider[p]
	if !subscribed {
		if watches.byProvider == nil {
			watches.byProvider = make(map[verbs.Provider]*watch)
		}
		w = &watch{conns: make(map[*Conn]struct{})}
		w.changes = eventqueue.New(func(change verbs.Change) { w.broadcast(p, change) }, maxChanges, eventqueue.DropOldest)
		watches.byProvider[p] = w
	}
	_, listed := w.conns[c]
	w.conns[c] = struct{}{}
	watches.mu.Unlock()

	if !subscribed {
		// This needs no lock. Only the last connection to be removed reads w.stop,
		// and c cannot be removed yet.
		w.stop, _ = p.Watch(w.queue)
	}
	if !listed {
		context.AfterFunc(c.ctx, func() { w.remove(p, c) })
	}
}

// remove takes c off the list, and unsubscribes if it was the last. It takes watches.mu.
func (w *watch) remove(p verbs.Provider, c *Conn) {
	watches.mu.Lock()
	delete(w.conns, c)
	last := len(w.conns) == 0
	if last {
		delete(watches.byProvider, p)
	}
	watches.mu.Unlock()
	if last && w.stop != nil {
		w.stop()
	}
}

// queue keeps change for broadcast, if it could matter to a connection.
func (w *watch) queue(change verbs.Change) {
	if change.Kind != verbs.NeighbourChanged || change.Down {
		w.changes.Push(change)
	}
}

// broadcast passes a change of p to every connection. It takes watches.mu.
func (w *watch) broadcast(p verbs.Provider, change verbs.Change) {
	watches.mu.Lock()
	conns := slices.Collect(maps.Keys(w.conns))
	watches.mu.Unlock()
	for _, c := range conns {
		if change.Final {
			c.providerEnded(p)
		} else {
			c.networkChanged(change)
		}
	}
}

// providerEnded fails the connection if no provider is left on which a path could
// come back. It takes c.mu.
func (c *Conn) providerEnded(p provider.Provider) {
	c.mu.Lock()
	defer c.mu.Unlock()
	anyLeft := false
	for i := range c.slots {
		s := &c.slots[i]
		if s.info.Path.Provider == p {
			s.providerEnded = true
		}
		if s.info.Path.Provider != nil && !s.providerEnded {
			anyLeft = true
		}
	}
	if !anyLeft {
		c.fail(verbs.ErrDeviceRemoved)
	}
}

// networkChanged suspects a subflow whose link is down, and probes or redials one
// that may have changed. It takes c.mu.
func (c *Conn) networkChanged(change verbs.Change) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.started || c.err != nil {
		return
	}
	now := time.Now()
	routeChange := change.Kind == verbs.PathChanged
	specific := change.Interface != "" || change.Addr.IsValid()
	for i := range c.slots {
		s := &c.slots[i]
		if !mayAffect(change, &s.info.Path) {
			continue
		}
		sf := s.subflow
		down := change.Down && specific && !routeChange
		switch {
		case sf == nil || sf.suspect():
			// Routes change too often to be worth a dial each time.
			c.redialIfNeeded(s, !change.Down && !routeChange)
		case down && !sf.awaitingAck() && s.path.crowded():
			// The last few of the crowd tell the peer, and test the path for the rest.
			s.path.fail(now)
			c.suspectWithPath(sf, errLinkDown, now)
		case down:
			c.suspectAndTellPeer(sf, errLinkDown)
		case s.path.crowded():
			s.path.probeBy(now)
		case !sf.awaitingAck():
			c.probe(sf)
		}
	}
	c.flushMayUnlock()
}

// mayAffect reports whether change names no interface or address other than those of path.
func mayAffect(change verbs.Change, path *provider.Path) bool {
	if change.Interface != "" && change.Interface != path.Interface {
		return false
	}
	return !change.Addr.IsValid() || change.Addr == path.Local || change.Addr == path.Remote.Addr()
}
