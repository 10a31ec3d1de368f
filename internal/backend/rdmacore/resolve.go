//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"context"
	"fmt"
	"net/netip"
	"syscall"
	"time"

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
	if record := r.provider.explicitPath(r.path); record != nil {
		if record.SourceGID.As16() != id.raw.SGID || record.DestinationGID.As16() != id.raw.DGID {
			return fmt.Errorf("%w: %v is no longer at GID %v",
				verbs.ErrStalePath, r.path.Remote.Addr(), record.DestinationGID)
		}
		return id.setPath(ctx, encodePath(record, r.path.FlowLabel))
	}
	// On InfiniBand the kernel would ask the subnet administrator for each connection.
	// On RoCE it takes a flow label or an MTU only as part of a whole path.
	network := r.provider.network
	peerMTU, limited := peerMTUs.Get(r.path.Remote.Addr(), peerMTUMaxAge)
	limited = limited && r.portSpace == ffi.PortSpaceTCP
	if network == IWARP || (network == RoCE && r.path.FlowLabel == 0 && !limited) {
		return r.askKernel(ctx, id)
	}
	cached, err := r.cachedRoute(ctx, id.dev, routeKey{sgid: id.raw.SGID, dgid: id.raw.DGID, pkey: id.raw.PKey})
	if err != nil {
		return err
	}
	route := *cached
	if limited {
		route.MTU = min(route.MTU, uint8(peerMTU))
	}
	return id.setPath(ctx, encodeRecord(&route, r.path.FlowLabel))
}

// cachedRoute returns the route that the kernel would resolve. It asks the kernel only if
// no other connection has just done so. The caller fills in the GIDs and the P_Key of key.
func (r *resolver) cachedRoute(ctx context.Context, d *device, key routeKey) (*ffi.PathRec, error) {
	key.remote, key.portSpace = r.path.Remote, r.portSpace
	key.class, key.timers = r.class, r.timers
	key.generation = d.addressGeneration.Load()
	return d.routes.get(ctx, key, func() (*ffi.PathRec, error) {
		// Other dials may wait longer than this one. Each step has its own timeout.
		return r.queryRoute(context.WithoutCancel(ctx), d)
	})
}

// queryRoute resolves the route on a temporary identifier.
func (r *resolver) queryRoute(ctx context.Context, d *device) (*ffi.PathRec, error) {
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
	return new(*id.path()), nil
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
	return id.resolveRoute(ctx, r.provider.network == InfiniBand, r.timers.CM.ResolveTimeout)
}

// awaitResolution waits for the kernel's answer. The kernel enforces the timeout, but may
// extend it for a busy subnet manager, so the wait ends with timedOut's error some time later.
func (id *cmID) awaitResolution(ctx context.Context, timeout time.Duration, timedOut func() error) error {
	// The kernel answers at once if it knows the neighbour, and for any route but
	// InfiniBand's. Reading that answer here spares a timer and two changes of goroutine.
	id.dev.pollCMEvents(id)
	if !id.hasAnswer() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, 2*timeout+time.Second, timedOut())
		defer cancel()
	}
	_, err := id.await(ctx)
	return err
}

func (id *cmID) resolveAddr(ctx context.Context, local netip.Addr, remote netip.AddrPort, timeout time.Duration) error {
	if err := context.Cause(ctx); err != nil {
		return err
	}
	id.expect(resolvingAddr)
	errno := ffi.ResolveAddr(id.raw, ffi.NewSockaddr(netip.AddrPortFrom(local, 0)), ffi.NewSockaddr(remote), timeout)
	switch {
	case errno == 0:
	case errno == syscall.EACCES && !id.isLockedOut():
		return unreachableFor("its route is prohibited")
	case errno == syscall.EPERM:
		return unreachableFor("an IPsec policy of this host blocks it")
	case id.dev.refusesCalls(errno):
		return id.dev.callError("rdma_resolve_addr", errno)
	case errno == syscall.EADDRNOTAVAIL:
		return addrNotAvailableError(local)
	default:
		return resolutionError(errno)
	}
	timedOut := func() error { return resolutionError(syscall.ETIMEDOUT) }
	if err := id.awaitResolution(ctx, timeout, timedOut); err != nil {
		return err
	}
	return id.checkDevice()
}

// isLockedOut reports whether the kernel refuses every call on id, as it does after a
// change of credentials. It sets an option that does not exist.
func (id *cmID) isLockedOut() bool {
	const noSuchLevel = 0xff
	return ffi.SetOption(id.raw, noSuchLevel, 0, new(uint8)) == syscall.EACCES
}

// refusesCalls reports whether errno is about the device or the process, and so says
// nothing of the call that gave it.
func (d *device) refusesCalls(errno syscall.Errno) bool {
	return d.removed() || errno == syscall.ENXIO || errno == syscall.EACCES
}

func (id *cmID) resolveRoute(ctx context.Context, infiniBand bool, timeout time.Duration) error {
	if err := context.Cause(ctx); err != nil {
		return err
	}
	if infiniBand {
		id.expect(queryingSubnet)
	} else {
		id.expect(resolvingRoute)
	}
	switch errno := ffi.ResolveRoute(id.raw, timeout); {
	case errno == 0:
		return id.awaitResolution(ctx, timeout, func() error { return routeError(syscall.ETIMEDOUT, infiniBand) })
	case id.dev.refusesCalls(errno):
		return id.dev.callError("rdma_resolve_route", errno)
	default:
		return routeError(errno, infiniBand)
	}
}

// setPath gives the kernel a route, in place of resolveRoute.
func (id *cmID) setPath(ctx context.Context, path *ffi.PathData) error {
	id.expect(resolvingRoute)
	if err := setOption(id, ffi.LevelIB, ffi.OptionPath, path); err != nil {
		return err
	}
	id.dev.pollCMEvents(id) // the call has queued the answer
	_, err := id.await(ctx)
	return err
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
