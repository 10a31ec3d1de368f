package ib

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/umad"
	"github.com/rdmaconn/rdmaconn/internal/base/cache"
	"github.com/rdmaconn/rdmaconn/internal/topology/sa"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// statLifetime is how long a local port is assumed to keep its LIDs, which are its
// addresses within the subnet.
const statLifetime = time.Second

// A system holds the calls that a fabric makes to the host. Tests replace them.
type system struct {
	devices    func() ([]provider.Device, error)
	kernelPath func(context.Context, provider.Path, qos.Class) (provider.Path, error)
	watchLinks func(notify func(verbs.Change)) (stop func(), err error)
	open       func(device string, port int) (sa.Transport, error)
	stat       func(device string, port int) (umad.PortInfo, error)
}

func openUmad(device string, port int) (sa.Transport, error) {
	p, err := umad.Open(device, port)
	if err != nil {
		return nil, err
	}
	return p, nil
}

// A fabric is the subnets of this host's ports. It implements rdmacore.Fabric.
type fabric struct {
	system
	sessions
	// kernelQueries lets concurrent callers share a query for the kernel's path.
	kernelQueries singleflight.Group
	stats         cache.Cache[port, umad.PortInfo]
}

// A port is one port of a local device.
type port struct {
	device string
	number int
}

// Paths asks the subnet administrator (SA) of route's port for the paths to route's
// destination. If the SA cannot be asked, it returns the kernel's path.
func (f *fabric) Paths(ctx context.Context, route provider.Path, class qos.Class) ([]provider.Path, error) {
	s, err := f.acquire(ctx, route)
	if err != nil {
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		return f.fallBack(ctx, route, class, err)
	}
	defer f.release(s)
	ib := route.InfiniBand
	paths, err := s.Paths(ctx, route, sa.Query{
		Source: ib.SourceGID, Destination: ib.DestinationGID, PartitionKey: ib.PartitionKey,
		ServiceID: sa.ServiceID(route.Remote.Port()), QoSClass: class.QoSClass(),
	})
	// If the SA has no path or is silent, the kernel could do no better, since it asks
	// the same one.
	silent := errors.Is(err, sa.ErrUnavailable) && !errors.Is(err, sa.ErrNotSent)
	if err == nil || ctx.Err() != nil || errors.Is(err, verbs.ErrUnreachable) || silent {
		return paths, err
	}
	return f.fallBack(ctx, route, class, err)
}

// fallBack returns the one path that the kernel would use, with a note of why the
// SA's list is missing. Concurrent callers share one query.
func (f *fabric) fallBack(
	ctx context.Context, route provider.Path, class qos.Class, why error,
) ([]provider.Path, error) {
	key := fmt.Sprint(route.Interface, " ", route.Local, route.Remote, class)
	shared := f.kernelQueries.DoChan(key, func() (any, error) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), qos.DefaultFailureTimeout)
		defer cancel()
		return f.kernelPath(ctx, route, class)
	})
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case result := <-shared:
		if result.Err != nil {
			return nil, result.Err
		}
		// The result is shared, so each caller gets its own copy.
		p := result.Val.(provider.Path)
		p.InfiniBand = new(*p.InfiniBand)
		p.Components = slices.Clone(p.Components)
		note := fmt.Sprintf("this is the kernel's one path, and its switches are unknown: %v", why)
		p.Notes = append(slices.Clip(p.Notes), note)
		return []provider.Path{p}, nil
	}
}

// Check returns an error if p is known to be stale, judging by the local port's state
// and by what its session has learned. It sends nothing.
func (f *fabric) Check(ctx context.Context, p provider.Path) error {
	at := port{p.Device, p.Port}
	if err := f.checkLocal(ctx, at, p.InfiniBand.SourceLID); err != nil {
		return err
	}
	if s := f.touch(at); s != nil {
		return s.Check(p)
	}
	return nil
}

// checkLocal returns an error if a local port is down or no longer has lid. Only a
// good result is taken from the cache.
func (f *fabric) checkLocal(ctx context.Context, at port, lid uint16) error {
	if info, ok := f.stats.Get(at, statLifetime); ok && info.Active && info.Owns(lid) {
		return nil
	}
	info, err := f.stats.Load(ctx, at, 0, func() (umad.PortInfo, error) { return f.stat(at.device, at.number) })
	if err != nil {
		return ctx.Err() // a port that cannot be read is no evidence that the path is stale
	}
	switch {
	case !info.Active:
		return fmt.Errorf("%w: port %d of %s is down", verbs.ErrStalePath, at.number, at.device)
	case !info.Owns(lid):
		return fmt.Errorf("%w: port %d of %s no longer has LID %d; list the paths again",
			verbs.ErrStalePath, at.number, at.device, lid)
	}
	return nil
}
