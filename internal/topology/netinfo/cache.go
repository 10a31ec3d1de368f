package netinfo

import (
	"context"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/cache"
)

const (
	// unwatchedMaxAge is how long a result is reused while no subscription would
	// report a change to it. It is long enough to serve a burst of dials.
	unwatchedMaxAge = 100 * time.Millisecond
	// watchedMaxAge applies during a subscription. It is there for the changes that
	// the kernel does not announce.
	watchedMaxAge = 5 * time.Second
)

type routeKey struct{ local, remote netip.Addr }

var (
	linkCache  cache.Cache[struct{}, links]
	routeCache cache.Cache[routeKey, route]

	// watched is set while a subscription clears the caches after each change.
	watched atomic.Bool
)

// maxAge returns how old a cached result may be.
func maxAge() time.Duration {
	if watched.Load() {
		return watchedMaxAge
	}
	return unwatchedMaxAge
}

// cachedLinks is readLinks through the cache. The caller must not change the result.
func cachedLinks() (links, error) {
	return linkCache.Load(context.Background(), struct{}{}, maxAge(), readLinks)
}

// cachedRoute is findRoute through the cache. An unspecified local address counts
// as none.
func cachedRoute(local, remote netip.Addr) (route, error) {
	if local.IsUnspecified() {
		local = netip.Addr{}
	}
	key := routeKey{local, remote}
	// The closure for Load is allocated, so a hit returns before there is one.
	if r, ok := routeCache.Get(key, maxAge()); ok {
		return r, nil
	}
	return routeCache.Load(context.Background(), key, maxAge(), func() (route, error) {
		return findRoute(key.local, key.remote)
	})
}

func clearCaches() {
	linkCache.Clear()
	routeCache.Clear()
}
