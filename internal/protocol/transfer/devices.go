package transfer

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/base/wakeup"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// This file keeps every pool registered on every adapter, as both come and go.

// needsRegistration reports whether p's rails share one domain for each device, in which pools are
// registered whole. Any other rail has a domain of its own, with a region for each lease. Tests
// replace it, to treat simulated devices as adapters.
var needsRegistration = func(p provider.Provider) bool { return p.Backend() == provider.Adapter }

// A device is an adapter, with the domain that all of the node's rails on it share.
type device struct {
	deviceKey
	domain verbs.OpenedDomain
	proofs proofRegions
}

type deviceKey struct {
	provider verbs.Provider
	name     string
}

func (d *device) removed() bool {
	domain, ok := d.domain.Domain.(verbs.DeviceDomain)
	return ok && domain.Removed()
}

func (d *device) removedError() error { return fmt.Errorf("%w: %s", verbs.ErrDeviceRemoved, d.name) }

// devices holds a node's adapters and pools.
type devices struct {
	node *Node

	changeMu sync.Mutex
	pools    map[*Pool]struct{}
	closing  bool

	// open changes under both locks, so that a rail need not wait for a new pool.
	mu   sync.Mutex
	open map[deviceKey]*device
}

// start begins to follow the node's adapters.
func (ds *devices) start(n *Node) {
	ds.node = n
	ds.pools = make(map[*Pool]struct{})
	ds.open = make(map[deviceKey]*device)
	changed := make(chan struct{}, 1)
	notify := func(c verbs.Change) {
		if c.Kind == verbs.DeviceChanged || c.Kind == verbs.AddressChanged {
			wakeup.Send(changed)
		}
	}
	var stops []func()
	for _, p := range n.config.Providers {
		if !needsRegistration(p) {
			continue
		}
		// Without a watch, a new adapter is still opened for its first rail.
		if stop, err := verbs.WatchHost(p, notify); err == nil {
			stops = append(stops, stop)
		}
	}
	n.workers.Go(func() {
		ds.follow(changed)
		for _, stop := range stops {
			stop()
		}
	})
}

func (ds *devices) follow(changed <-chan struct{}) {
	const settleDelay = 50 * time.Millisecond // lets a new device get its addresses
	for ctx := ds.node.ctx; ctx.Err() == nil; {
		select {
		case <-ctx.Done():
		case <-changed:
			_ = backoff.Sleep(ctx, settleDelay)
			ds.changeMu.Lock()
			_ = ds.refreshLocked() // a rail on a device that has failed says why
			ds.changeMu.Unlock()
		}
	}
}

// refreshLocked closes the adapters that have gone, and opens the new ones if there are pools. It
// returns the shortages that it has met. An adapter that cannot be used at all has no paths either.
func (ds *devices) refreshLocked() (shortage error) {
	for _, d := range ds.open {
		if d.removed() {
			ds.closeLocked(d)
		}
	}
	for _, p := range ds.node.config.Providers {
		if !needsRegistration(p) || len(ds.pools) == 0 {
			continue
		}
		listed, _ := p.Devices()
		for _, d := range listed {
			if len(d.Addrs) == 0 {
				continue
			}
			_, err := ds.openLocked(ds.node.ctx, deviceKey{p, d.Name})
			if !errors.Is(err, verbs.ErrNoDevice) && !errors.Is(err, verbs.ErrDeviceRemoved) {
				shortage = errors.Join(shortage, err)
			}
		}
	}
	return shortage
}

// get returns the named device of p, with every pool registered. It is nil for a software back end.
func (ds *devices) get(ctx context.Context, p verbs.Provider, name string) (*device, error) {
	if !needsRegistration(p) {
		return nil, nil //nolint:nilnil // as the comment says
	}
	key := deviceKey{p, name}
	ds.mu.Lock()
	d := ds.open[key]
	ds.mu.Unlock()
	if d != nil && !d.removed() {
		return d, nil
	}
	ds.changeMu.Lock()
	defer ds.changeMu.Unlock()
	return ds.openLocked(ctx, key)
}

func (ds *devices) openLocked(ctx context.Context, key deviceKey) (*device, error) {
	d := ds.open[key]
	switch {
	case d != nil && !d.removed():
		return d, nil
	case d != nil:
		ds.closeLocked(d)
	}
	domain, err := key.provider.OpenDomain(ctx, key.name)
	if err != nil {
		return nil, err
	}
	d = &device{deviceKey: key, domain: domain}
	d.proofs, err = newProofRegions(domain)
	if err != nil {
		return nil, errors.Join(err, domain.Close())
	}
	for p := range ds.pools {
		p.setRegistration(d, d.register(&p.memory))
	}
	ds.mu.Lock()
	defer ds.mu.Unlock()
	ds.open[key] = d
	return d, nil
}

// closeLocked closes a device that has gone, or that nothing uses any longer.
func (ds *devices) closeLocked(d *device) {
	ds.mu.Lock()
	delete(ds.open, d.deviceKey)
	ds.mu.Unlock()
	for p := range ds.pools {
		_ = p.dropRegistration(d)
	}
	d.proofs.close()
	_ = d.domain.Close()
}

func (p *Pool) setRegistration(d *device, r *registration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.registrations[d] = r
}

func (p *Pool) dropRegistration(d *device) error {
	p.mu.Lock()
	r := p.registrations[d]
	delete(p.registrations, d)
	p.mu.Unlock()
	if r == nil {
		return nil
	}
	return r.close()
}

// addPool registers p on every adapter, or else on none.
func (ds *devices) addPool(p *Pool) error {
	ds.changeMu.Lock()
	defer ds.changeMu.Unlock()
	switch {
	case ds.closing:
		return net.ErrClosed
	case len(ds.pools) == maxPools:
		return overLimit("pools", maxPools)
	}
	ds.pools[p] = struct{}{}
	err := ds.refreshLocked()
	for _, d := range ds.open {
		if err != nil {
			break
		}
		if p.registrations[d] == nil {
			p.setRegistration(d, d.register(&p.memory))
		}
		err = p.registrations[d].err
	}
	if err != nil {
		return errors.Join(err, ds.removePoolLocked(p))
	}
	return nil
}

func (ds *devices) removePool(p *Pool) error {
	ds.changeMu.Lock()
	defer ds.changeMu.Unlock()
	return ds.removePoolLocked(p)
}

func (ds *devices) removePoolLocked(p *Pool) (err error) {
	delete(ds.pools, p)
	for _, d := range ds.open {
		err = errors.Join(err, p.dropRegistration(d))
	}
	return err
}

// refuseNewPools returns the pools, and sees to it that no more are added.
func (ds *devices) refuseNewPools() []*Pool {
	ds.changeMu.Lock()
	defer ds.changeMu.Unlock()
	ds.closing = true
	return slices.Collect(maps.Keys(ds.pools))
}

// close closes the adapters, once no pool and no rail is left.
func (ds *devices) close() {
	ds.changeMu.Lock()
	defer ds.changeMu.Unlock()
	for _, d := range ds.open {
		ds.closeLocked(d)
	}
}
