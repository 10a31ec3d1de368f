//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"fmt"
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/sysfs"
	"github.com/rdmaconn/rdmaconn/internal/topology/netinfo"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A watcher passes on changes from several goroutines, one at a time.
type watcher struct {
	mu     sync.Mutex
	notify func(verbs.Change) // nil once stopped
}

func (w *watcher) tell(change verbs.Change) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.notify != nil {
		w.notify(change)
	}
}

// watchers holds each *watcher, for the events of open devices.
var watchers sync.Map

func broadcast(change verbs.Change) {
	for w := range watchers.Range {
		w.(*watcher).tell(change)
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
	stopLinks, err := netinfo.Watch(w.tell)
	if err != nil {
		return nil, err
	}
	hotplugs, err := watchHotplug(func(h hotplug) { w.tell(verbs.Change{Kind: verbs.DeviceChanged, Down: h.removed}) })
	// A sandbox that has no such socket has no devices to tell of either.
	if _, none := sysfs.Host.Ports(); err != nil && none == nil {
		stopLinks()
		return nil, fmt.Errorf("watch RDMA devices: %w", err)
	}
	stopFabric := func() {}
	if fabric != nil {
		if stopFabric, err = fabric.Watch(w.tell); err != nil {
			stopLinks()
			hotplugs.stop()
			return nil, err
		}
	}
	watchers.Store(w, nil)
	return sync.OnceFunc(func() {
		watchers.Delete(w)
		stopLinks()
		stopFabric()
		hotplugs.stop()
		w.mu.Lock()
		defer w.mu.Unlock()
		w.notify = nil
	}), nil
}
