//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"context"
	"fmt"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// chosen returns the PathRecord that path insists on, if it does.
func (p *Provider) chosen(path provider.Path) *provider.InfiniBandPath {
	if p.network == InfiniBand && path.InfiniBand != nil && path.InfiniBand.DestinationLID != 0 {
		return path.InfiniBand
	}
	return nil
}

// resolve returns an identifier that is ready to connect along path.
func (p *Provider) resolve(ctx context.Context, d *device, path provider.Path, space uintptr, o verbs.Options) (*identifier, error) {
	id, err := d.newIdentifier(space)
	if err != nil {
		return nil, verbs.AtStage(verbs.StageAddress, err)
	}
	timers := o.Timers.Derive(o.Timeout())
	err = o.Trace.Run(verbs.StageAddress, func() error {
		return id.resolveAddr(ctx, path.Local, path.Remote, timers.CM.ResolveTimeout)
	})
	if err == nil {
		err = o.Trace.Run(verbs.StageRoute, func() error { return p.resolveRoute(ctx, id, path, space, o) })
	}
	if err != nil {
		id.destroy()
		return nil, err
	}
	return id, nil
}

func (p *Provider) resolveRoute(ctx context.Context, id *identifier, path provider.Path, space uintptr, o verbs.Options) error {
	record := p.chosen(path)
	if record != nil && (record.SourceGID.As16() != id.c.sgid || record.DestinationGID.As16() != id.c.dgid) {
		return fmt.Errorf("%w: %v is no longer at GID %v", verbs.ErrStalePath, path.Remote.Addr(), record.DestinationGID)
	}
	// The kernel would ask the subnet administrator for each connection, and it
	// cannot be given a flow label without the rest of a path.
	if record == nil && (p.network == InfiniBand || p.network == RoCE && path.FlowLabel != 0) {
		var err error
		if record, err = p.sharedRoute(ctx, id, path, space, o); err != nil {
			return err
		}
	}
	if record != nil {
		return id.setPath(ctx, encodePath(record, path.FlowLabel))
	}
	return p.askKernel(ctx, id, path, space, o)
}

// sharedRoute returns the route that the kernel would resolve for id, asking
// only if no other dial has just done so.
func (p *Provider) sharedRoute(ctx context.Context, id *identifier, path provider.Path, space uintptr, o verbs.Options) (*provider.InfiniBandPath, error) {
	d, timers := id.dev, o.Timers.Derive(o.Timeout())
	key := routeKey{
		sgid: id.c.sgid, dgid: id.c.dgid, pkey: id.c.pkey, remote: path.Remote, portSpace: space,
		class: o.Class, timers: timers, generation: d.addressGeneration.Load(),
	}
	return d.routes.get(ctx, key, func() (*provider.InfiniBandPath, error) {
		if !d.retain() {
			return nil, verbs.ErrDeviceRemoved
		}
		defer d.release()
		scout, err := d.newIdentifier(space)
		if err != nil {
			return nil, err
		}
		defer scout.destroy()
		// Others may wait longer than this dial. Each step has its own timeout.
		ctx := context.WithoutCancel(ctx)
		if err := scout.resolveAddr(ctx, path.Local, path.Remote, timers.CM.ResolveTimeout); err != nil {
			return nil, err
		}
		if err := p.askKernel(ctx, scout, path, space, o); err != nil {
			return nil, err
		}
		return new(scout.path().decode()), nil
	})
}

// askKernel has the kernel resolve the route of id.
func (p *Provider) askKernel(ctx context.Context, id *identifier, path provider.Path, space uintptr, o verbs.Options) error {
	d := id.dev
	timers := o.Timers.Derive(o.Timeout())
	if tos, whyNot := serviceType(o.Class, p.network, d.limits.vendor, path.Local.Is4()); o.Class != qos.DefaultClass && whyNot == "" {
		if err := setOption(id, levelID, optionTOS, &tos); err != nil {
			return err
		}
	}
	if p.network == RoCE && space == spaceTCP {
		// This tells the peer. Our own queue pair is told directly, so a
		// kernel without the option costs little.
		_ = setOption(id, levelID, optionAckTimeout, new(qos.Exponent(timers.QP.AckTimeout)))
	}
	d.mu.Lock()
	id.holdRoute = d.iwarp
	d.mu.Unlock()
	return id.resolveRoute(ctx, timers.CM.ResolveTimeout)
}

// ResolveGIDs returns route, a path from Route, with an InfiniBand that holds
// the two ports' GIDs and the partition key. It asks IPoIB, and not the subnet
// administrator.
func (p *Provider) ResolveGIDs(ctx context.Context, route provider.Path) (provider.Path, error) {
	route.InfiniBand = nil
	d, err := p.deviceFor(ctx, route)
	if err != nil {
		return provider.Path{}, err
	}
	defer d.release()
	id, err := d.newIdentifier(spaceTCP)
	if err != nil {
		return provider.Path{}, err
	}
	defer id.destroy()
	timeout := qos.Timers{}.Derive(qos.DefaultFailureTimeout).CM.ResolveTimeout
	if err := id.resolveAddr(ctx, route.Local, route.Remote, timeout); err != nil {
		return provider.Path{}, verbs.AtStage(verbs.StageAddress, err)
	}
	route.InfiniBand = new((&ibvSAPathRec{sgid: id.c.sgid, dgid: id.c.dgid, pkey: id.c.pkey}).decode())
	return route, nil
}

// KernelPath returns route, a path from Route, with the one path that the kernel
// would take for class. It needs no access to management datagrams.
func (p *Provider) KernelPath(ctx context.Context, route provider.Path, class qos.Class) (provider.Path, error) {
	route.InfiniBand = nil
	d, err := p.deviceFor(ctx, route)
	if err != nil {
		return provider.Path{}, err
	}
	defer d.release()
	id, err := p.resolve(ctx, d, route, spaceTCP, verbs.Options{Class: class})
	if err != nil {
		return provider.Path{}, err
	}
	defer id.destroy()
	record := id.path().decode()
	if _, whyNot := serviceType(class, p.network, d.limits.vendor, route.Local.Is4()); whyNot == "" {
		record.QoSClass = class.QoSClass()
	}
	route.InfiniBand, route.MTU = &record, qos.Figure[int]{Value: record.MTU, Source: qos.Reported}
	if record.Rate > 0 {
		route.Bandwidth = qos.Figure[qos.Rate]{Value: record.Rate, Source: qos.Reported}
	}
	return route, nil
}
