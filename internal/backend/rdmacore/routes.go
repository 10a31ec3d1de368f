package rdmacore

import (
	"context"
	"maps"
	"net/netip"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

const (
	// routeLife bounds how long a route outlasts a change that no event reports,
	// such as a new LID at the far end.
	routeLife = 2 * time.Second
	// maxRoutes bounds a routeCache, which is emptied when it is full.
	maxRoutes = 4096
)

// A routeKey is all that the kernel's choice of a route depends on.
type routeKey struct {
	sgid, dgid [16]byte
	pkey       [2]byte
	// remote and space make the service ID, which a QoS policy may look at.
	remote netip.AddrPort
	space  uintptr
	class  qos.Class
	timers qos.Timers
	era    uint32 // the device's addressEra
}

// A routeCache lets dials share the kernel's routes. It keeps no errors.
type routeCache struct {
	mu      sync.Mutex
	queries map[routeKey]*routeQuery
}

type routeQuery struct {
	done chan struct{}
	// The rest is set before done is closed, under the cache's lock.
	route    *provider.InfiniBandPath
	err      error
	answered time.Time
}

// get returns the route for key, which the caller must not change. If ctx ends
// first, ask carries on for others.
func (c *routeCache) get(ctx context.Context, key routeKey, ask func() (*provider.InfiniBandPath, error)) (*provider.InfiniBandPath, error) {
	c.mu.Lock()
	q := c.queries[key]
	if q == nil || q.err != nil || q.route != nil && time.Since(q.answered) > routeLife {
		if c.queries == nil || len(c.queries) >= maxRoutes {
			c.queries = make(map[routeKey]*routeQuery)
		}
		q = &routeQuery{done: make(chan struct{})}
		c.queries[key] = q
		go func() {
			defer close(q.done)
			route, err := ask()
			c.mu.Lock()
			defer c.mu.Unlock()
			q.route, q.err, q.answered = route, err, time.Now()
		}()
	}
	c.mu.Unlock()
	select {
	case <-q.done:
		return q.route, q.err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// forget drops the routes to a peer that did not answer.
func (c *routeCache) forget(remote netip.AddrPort) {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.queries, func(key routeKey, _ *routeQuery) bool { return key.remote == remote })
}
