//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"context"
	"fmt"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// explicitPath returns the PathRecord that the caller chose for path, or nil if
// the choice is left to the kernel.
func (p *Provider) explicitPath(path provider.Path) *provider.InfiniBandPath {
	if p.network == InfiniBand && path.InfiniBand != nil && path.InfiniBand.DestinationLID != 0 {
		return path.InfiniBand
	}
	return nil
}

// A resolver finds the address and the route for one connection or SIDR request.
type resolver struct {
	provider  *Provider
	path      provider.Path
	portSpace uintptr
	class     qos.Class
	timers    qos.Timers
}

// resolve returns an identifier that is ready to connect along path.
func (p *Provider) resolve(
	ctx context.Context, d *device, path provider.Path, portSpace uintptr, o verbs.Options,
) (*cmID, error) {
	id, err := d.newID(portSpace)
	if err != nil {
		return nil, verbs.AtStage(verbs.StageAddress, err)
	}
	r := &resolver{provider: p, path: path, portSpace: portSpace, class: o.Class, timers: o.Timers.Derive(o.Timeout())}
	err = o.Trace.Run(verbs.StageAddress, func() error { return r.resolveAddr(ctx, id) })
	if err == nil {
		err = o.Trace.Run(verbs.StageRoute, func() error { return r.resolveRoute(ctx, id) })
	}
	if err != nil {
		id.destroy()
		return nil, err
	}
	return id, nil
}

func (r *resolver) resolveAddr(ctx context.Context, id *cmID) error {
	return id.resolveAddr(ctx, r.path.Local, r.path.Remote, r.timers.CM.ResolveTimeout)
}

func (r *resolver) resolveRoute(ctx context.Context, id *cmID) error {
	network := r.provider.network
	record := r.provider.explicitPath(r.path)
	switch {
	case record != nil:
		if record.SourceGID.As16() != id.raw.SGID || record.DestinationGID.As16() != id.raw.DGID {
			return fmt.Errorf("%w: %v is no longer at GID %v",
				verbs.ErrStalePath, r.path.Remote.Addr(), record.DestinationGID)
		}
	case network == InfiniBand, network == RoCE && r.path.FlowLabel != 0:
		// On InfiniBand the kernel would ask the subnet administrator for each
		// connection. On RoCE it takes a flow label only as part of a whole path.
		var err error
		record, err = r.cachedRoute(ctx, id)
		if err != nil {
			return err
		}
	default:
		return r.askKernel(ctx, id)
	}
	return id.setPath(ctx, encodePath(record, r.path.FlowLabel))
}

// cachedRoute returns the route that the kernel would resolve for id. It asks the
// kernel only if no other dial has just done so.
func (r *resolver) cachedRoute(ctx context.Context, id *cmID) (*provider.InfiniBandPath, error) {
	d := id.dev
	key := routeKey{
		sgid:       id.raw.SGID,
		dgid:       id.raw.DGID,
		pkey:       id.raw.PKey,
		remote:     r.path.Remote,
		portSpace:  r.portSpace,
		class:      r.class,
		timers:     r.timers,
		generation: d.addressGeneration.Load(),
	}
	return d.routes.get(ctx, key, func() (*provider.InfiniBandPath, error) {
		// Other dials may wait longer than this one. Each step has its own timeout.
		return r.queryRoute(context.WithoutCancel(ctx), d)
	})
}

// queryRoute resolves the route on a temporary identifier.
func (r *resolver) queryRoute(ctx context.Context, d *device) (*provider.InfiniBandPath, error) {
	if !d.retain() {
		return nil, verbs.ErrDeviceRemoved
	}
	defer d.release()
	id, err := d.newID(r.portSpace)
	if err != nil {
		return nil, err
	}
	defer id.destroy()
	if err := r.resolveAddr(ctx, id); err != nil {
		return nil, err
	}
	if err := r.askKernel(ctx, id); err != nil {
		return nil, err
	}
	return decodePath(id.path()), nil
}

// askKernel has the kernel resolve the route of id.
func (r *resolver) askKernel(ctx context.Context, id *cmID) error {
	d := id.dev
	tos, whyNot := typeOfService(r.class, r.provider.network, &d.quirks, r.path.Local.Is4())
	if r.class != qos.DefaultClass && whyNot == "" {
		if err := setOption(id, ffi.LevelID, ffi.OptionTOS, &tos); err != nil {
			return err
		}
	}
	if r.provider.network == RoCE && r.portSpace == ffi.PortSpaceTCP {
		// The option only informs the peer. This end's queue pair is given the
		// timeout directly, so a kernel without the option costs little.
		_ = setOption(id, ffi.LevelID, ffi.OptionAckTimeout, new(qos.Exponent(r.timers.QP.AckTimeout)))
	}
	d.mu.Lock()
	id.holdRouteEvent = d.quirks.connectBlocks
	d.mu.Unlock()
	return id.resolveRoute(ctx, r.timers.CM.ResolveTimeout)
}

// ResolveGIDs returns route, a path from Route, with an InfiniBand that holds
// the two ports' GIDs and the partition key. It asks IPoIB, and not the subnet
// administrator.
func (p *Provider) ResolveGIDs(ctx context.Context, route provider.Path) (provider.Path, error) {
	route.InfiniBand = nil
	d, err := p.acquireDeviceFor(ctx, route)
	if err != nil {
		return provider.Path{}, err
	}
	defer d.release()
	id, err := d.newID(ffi.PortSpaceTCP)
	if err != nil {
		return provider.Path{}, err
	}
	defer id.destroy()
	timeout := qos.Timers{}.Derive(qos.DefaultFailureTimeout).CM.ResolveTimeout
	if err := id.resolveAddr(ctx, route.Local, route.Remote, timeout); err != nil {
		return provider.Path{}, verbs.AtStage(verbs.StageAddress, err)
	}
	route.InfiniBand = decodePath(&ffi.PathRec{SGID: id.raw.SGID, DGID: id.raw.DGID, PKey: id.raw.PKey})
	return route, nil
}

// KernelPath returns route, a path from Route, with the one path that the kernel
// would take for class. It needs no access to management datagrams.
func (p *Provider) KernelPath(ctx context.Context, route provider.Path, class qos.Class) (provider.Path, error) {
	route.InfiniBand = nil
	d, err := p.acquireDeviceFor(ctx, route)
	if err != nil {
		return provider.Path{}, err
	}
	defer d.release()
	id, err := p.resolve(ctx, d, route, ffi.PortSpaceTCP, verbs.Options{Class: class})
	if err != nil {
		return provider.Path{}, err
	}
	defer id.destroy()
	record := decodePath(id.path())
	if _, whyNot := typeOfService(class, p.network, &d.quirks, route.Local.Is4()); whyNot == "" {
		record.QoSClass = class.QoSClass()
	}
	route.InfiniBand = record
	route.MTU = qos.Figure[int]{Value: record.MTU, Source: qos.Reported}
	if record.Rate > 0 {
		route.Bandwidth = qos.Figure[qos.Rate]{Value: record.Rate, Source: qos.Reported}
	}
	return route, nil
}
