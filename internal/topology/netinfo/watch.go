package netinfo

import (
	"fmt"
	"net/netip"
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// hub shares one subscription among all watchers.
var hub struct {
	// setup is held while the subscription starts or stops.
	setup       sync.Mutex
	unsubscribe func()

	// mu is held while watchers are called, so that none is called after its stop.
	mu       sync.Mutex
	watchers map[*func(verbs.Change)]struct{}
}

// Watch calls notify after each change to links, addresses, routes or
// neighbours, until stop returns. By then this package's answers reflect the
// change. When events have been lost, it reports one change of each kind, for
// any interface and address.
//
// notify must not block, nor call Watch or stop.
func Watch(notify func(verbs.Change)) (stop func(), err error) {
	hub.setup.Lock()
	defer hub.setup.Unlock()
	if hub.unsubscribe == nil {
		if hub.unsubscribe, err = subscribe(publish); err != nil {
			return nil, fmt.Errorf("watch the network: %w", err)
		}
		dropCaches()
		watched.Store(exactChanges)
	}
	hub.mu.Lock()
	defer hub.mu.Unlock()
	if hub.watchers == nil {
		hub.watchers = make(map[*func(verbs.Change)]struct{})
	}
	hub.watchers[&notify] = struct{}{}
	return sync.OnceFunc(func() { unwatch(&notify) }), nil
}

func unwatch(notify *func(verbs.Change)) {
	hub.setup.Lock()
	defer hub.setup.Unlock()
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

func dropCaches() {
	linkCache.drop()
	routeCache.drop()
}

func publish(c verbs.Change) {
	if c.Kind == verbs.NeighbourChanged || c.Kind == verbs.PathChanged {
		routeCache.drop()
	} else {
		dropCaches()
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

// linkChanges reports how a link differs from before. Either may be nil.
func linkChanges(was, is *link, publish func(verbs.Change)) {
	switch {
	case is == nil && was == nil:
	case is == nil:
		publish(verbs.Change{Kind: verbs.DeviceChanged, Interface: was.name, Down: true})
	case was == nil:
		publish(verbs.Change{Kind: verbs.DeviceChanged, Interface: is.name})
	case was.name != is.name:
		linkChanges(was, nil, publish)
		linkChanges(nil, is, publish)
	case was.up != is.up || was.mtu != is.mtu || was.master != is.master:
		publish(verbs.Change{Kind: verbs.LinkChanged, Interface: is.name, Down: !is.up})
	}
}

func toAddr(ip []byte) netip.Addr {
	a, _ := netip.AddrFromSlice(ip)
	return a.Unmap()
}
