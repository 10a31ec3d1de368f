//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"fmt"
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A watcher serialises the calls of a Watch callback, which has several sources.
type watcher struct {
	mu     sync.Mutex
	notify func(verbs.Change) // nil once stopped
}

func (w *watcher) deliver(change verbs.Change) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.notify != nil {
		w.notify(change)
	}
}

// watchers is the set of every *watcher, which get the events of open devices.
var watchers sync.Map

func broadcast(change verbs.Change) {
	for w := range watchers.Range {
		w.(*watcher).deliver(change)
	}
}

// Watch implements verbs.Provider. It works before there is any device, and
// loads no library.
func (p *Provider) Watch(notify func(verbs.Change)) (stop func(), err error) {
	return p.watch(p.fabric, notify)
}

// WatchHost is Watch without the subnet, for [verbs.WatchHost].
func (p *Provider) WatchHost(notify func(verbs.Change)) (stop func(), err error) {
	return p.watch(nil, notify)
}

func (p *Provider) watch(fabric Fabric, notify func(verbs.Change)) (stop func(), err error) {
	w := &watcher{notify: notify}
	stopLinks, err := netinfo.Watch(func(c verbs.Change) {
		if c.Kind == verbs.AddressChanged && !c.Down {
			// It may have come from another interface, which only RoCE devices report.
			for _, d := range listOpenDevices() {
				d.checkBindingsSoon()
			}
		}
		w.deliver(c)
	})
	if err != nil {
		return nil, err
	}
	stopHotplug, err := watchHotplug(func(h hotplug) {
		w.deliver(verbs.Change{Kind: verbs.DeviceChanged, Down: h.removed})
	})
	if err != nil {
		stopLinks()
		return nil, fmt.Errorf("watch RDMA devices: %w", err)
	}
	stopFabric := func() {}
	if fabric != nil {
		stopFabric, err = fabric.Watch(w.deliver)
		if err != nil {
			stopLinks()
			stopHotplug()
			return nil, err
		}
	}
	watchers.Store(w, nil)
	return sync.OnceFunc(func() {
		watchers.Delete(w)
		stopLinks()
		stopFabric()
		stopHotplug()
		w.mu.Lock()
		defer w.mu.Unlock()
		w.notify = nil
	}), nil
}
