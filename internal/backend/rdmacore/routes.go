package rdmacore

import (
	"context"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/base/cache"
	"github.com/rdmaconn/rdmaconn/qos"
)

// routeMaxAge bounds how long a cached route outlasts a change that no event
// reports, such as a new LID at the far end.
const routeMaxAge = 2 * time.Second

// A routeKey is all that the kernel's choice of a route depends on.
type routeKey struct {
	sgid, dgid [16]byte
	pkey       [2]byte
	// remote and portSpace make up the service ID, which a QoS policy may look at.
	remote     netip.AddrPort
	portSpace  uintptr
	class      qos.Class
	timers     qos.Timers
	generation uint32 // the device's addressGeneration
}

// A routeCache lets dials share the routes that the kernel has resolved.
type routeCache struct {
	routes cache.Cache[routeKey, *ffi.PathRec]
}

// get returns the route for key, which the caller must not change. If ctx ends
// first, resolve carries on for other callers.
func (c *routeCache) get(
	ctx context.Context, key routeKey, resolve func() (*ffi.PathRec, error),
) (*ffi.PathRec, error) {
	return c.routes.Load(ctx, key, routeMaxAge, resolve)
}

// forget drops the routes to a peer that did not answer.
func (c *routeCache) forget(remote netip.AddrPort) {
	c.routes.DeleteFunc(func(key routeKey) bool { return key.remote == remote })
}
