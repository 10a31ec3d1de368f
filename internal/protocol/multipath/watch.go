package multipath

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// watches has the one subscription to each provider that all connections share,
// since a provider may open sockets for it.
var watches struct {
	sync.Mutex
	byProvider map[verbs.Provider]*watch
}

type watch struct {
	conns map[*Conn]struct{}
	// stop is nil until the subscription has been made.
	stop func()
}

// watch has c told of p's changes until it ends. Without them it would merely be
// slower to notice, so a provider that cannot be watched is no error.
func (c *Conn) watch(of provider.Provider) {
	p, ok := of.(verbs.Provider)
	if !ok {
		return
	}
	watches.Lock()
	w, shared := watches.byProvider[p]
	if !shared {
		if w = (&watch{conns: make(map[*Conn]struct{})}); watches.byProvider == nil {
			watches.byProvider = make(map[verbs.Provider]*watch)
		}
		watches.byProvider[p] = w
	}
	_, known := w.conns[c]
	w.conns[c] = struct{}{}
	watches.Unlock()

	if !shared {
		// Nobody can be the last to leave meanwhile, since c has not.
		w.stop, _ = p.Watch(w.tell)
	}
	if !known {
		context.AfterFunc(c.ctx, func() { w.leave(p, c) })
	}
}

func (w *watch) leave(p verbs.Provider, c *Conn) {
	watches.Lock()
	delete(w.conns, c)
	last := len(w.conns) == 0
	if last {
		delete(watches.byProvider, p)
	}
	watches.Unlock()
	if last && w.stop != nil {
		w.stop()
	}
}

func (w *watch) tell(change verbs.Change) {
	if change.Kind == verbs.NeighbourChanged && !change.Down {
		return
	}
	go func() {
		watches.Lock()
		conns := slices.Collect(maps.Keys(w.conns))
		watches.Unlock()
		for _, c := range conns {
			c.networkChanged(change)
		}
	}()
}

// networkChanged gives up a path whose link has gone, and checks or dials one
// that may have changed.
func (c *Conn) networkChanged(change verbs.Change) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.started || c.err != nil {
		return
	}
	for i := range c.slots {
		s := &c.slots[i]
		route := &s.info.Path
		concerned := (change.Interface == "" || change.Interface == route.Interface) &&
			(!change.Addr.IsValid() || change.Addr == route.Local || change.Addr == route.Remote.Addr())
		certain := change.Down && change.Kind != verbs.PathChanged && (change.Interface != "" || change.Addr.IsValid())
		switch p := s.path; {
		case !concerned:
		case p == nil || p.suspect.raised:
			// Routes change too often to be worth a dial each time.
			c.considerRepair(s, !change.Down && change.Kind != verbs.PathChanged)
		case certain:
			c.suspect(p, errLinkDown)
		case !p.waiting():
			c.probe(p)
		}
	}
	c.flush()
}
