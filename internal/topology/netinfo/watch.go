package netinfo

import (
	"fmt"
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// hub shares one subscription among all watchers.
var hub struct {
	// setupMu is held while the subscription starts or stops.
	setupMu     sync.Mutex
	unsubscribe func()

	// mu is held while watchers are called, so that none is called after its stop
	// function has returned.
	mu       sync.Mutex
	watchers map[*func(verbs.Change)]struct{}
}

// Watch calls notify after each change to links, addresses, routes or
// neighbours, until stop returns. When notify is called, this package's results
// already reflect the change. If events have been lost, Watch reports one change
// of each kind, with no interface or address.
//
// notify must not block, nor call Watch or stop.
func Watch(notify func(verbs.Change)) (stop func(), err error) {
	hub.setupMu.Lock()
	defer hub.setupMu.Unlock()
	if hub.unsubscribe == nil {
		var prompt bool
		hub.unsubscribe, prompt, err = subscribe(publish)
		if err != nil {
			return nil, fmt.Errorf("watch the network: %w", err)
		}
		clearCaches()
		watched.Store(prompt)
	}
	hub.mu.Lock()
	defer hub.mu.Unlock()
	if hub.watchers == nil {
		hub.watchers = make(map[*func(verbs.Change)]struct{})
	}
	hub.watchers[&notify] = struct{}{}
	return sync.OnceFunc(func() { unwatch(&notify) }), nil
}

// unwatch removes a watcher, and ends the subscription if that was the last.
func unwatch(notify *func(verbs.Change)) {
	hub.setupMu.Lock()
	defer hub.setupMu.Unlock()
	hub.mu.Lock()
	delete(hub.watchers, notify)
	last := len(hub.watchers) == 0
	hub.mu.Unlock()
	if last {
		watched.Store(false)
		hub.unsubscribe()
		hub.unsubscribe = nil
	}
}

// publish clears the caches that c affects, and then calls the watchers.
func publish(c verbs.Change) {
	if c.Kind == verbs.NeighbourChanged || c.Kind == verbs.PathChanged {
		routeCache.Clear()
	} else {
		clearCaches()
	}
	hub.mu.Lock()
	defer hub.mu.Unlock()
	for notify := range hub.watchers {
		(*notify)(c)
	}
}

// publishAll says that anything may have changed.
func publishAll(publish func(verbs.Change)) {
	for kind := verbs.LinkChanged; kind <= verbs.PathChanged; kind++ {
		publish(verbs.Change{Kind: kind})
	}
}

// publishLinkChange publishes how a link has changed. old is nil for a new link, and
// current is nil for one that was removed.
func publishLinkChange(old, current *link, publish func(verbs.Change)) {
	switch {
	case current == nil && old == nil:
	case current == nil:
		publish(verbs.Change{Kind: verbs.DeviceChanged, Interface: old.name, Down: true})
	case old == nil:
		publish(verbs.Change{Kind: verbs.DeviceChanged, Interface: current.name})
	case old.name != current.name:
		publishLinkChange(old, nil, publish)
		publishLinkChange(nil, current, publish)
	case old.up != current.up || old.mtu != current.mtu || old.master != current.master:
		publish(verbs.Change{Kind: verbs.LinkChanged, Interface: current.name, Down: !current.up})
	}
}
