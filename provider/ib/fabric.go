package ib

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/umad"
	"github.com/rdmaconn/rdmaconn/internal/topology/sa"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// statLifetime is how long a local port is assumed to keep its LIDs.
const statLifetime = time.Second

// A system is what a fabric needs of the host.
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
	fallbacks singleflight.Group

	statMu sync.Mutex
	stats  map[port]portStat
}

type port struct {
	device string
	number int
}

type portStat struct {
	umad.PortInfo
	at time.Time
}

// Paths asks the subnet administrator (SA) of route's port.
func (f *fabric) Paths(ctx context.Context, route provider.Path, class qos.Class) ([]provider.Path, error) {
	s, err := f.acquire(route)
	if err != nil {
		return f.fallBack(ctx, route, class, err)
	}
	defer f.release(s)
	ib := route.InfiniBand
	paths, err := s.Paths(ctx, route, sa.Query{
		Source: ib.SourceGID, Destination: ib.DestinationGID, PartitionKey: ib.PartitionKey,
		ServiceID: sa.ServiceID(route.Remote.Port()), QoSClass: class.QoSClass(),
	})
	// The kernel would only put the same question to the same SA.
	if err == nil || ctx.Err() != nil || errors.Is(err, verbs.ErrUnreachable) || errors.Is(err, sa.ErrUnavailable) {
		return paths, err
	}
	return f.fallBack(ctx, route, class, err)
}

// fallBack returns the kernel's path, with a note of why there is no other.
// Concurrent callers share one query.
func (f *fabric) fallBack(ctx context.Context, route provider.Path, class qos.Class, why error) ([]provider.Path, error) {
	shared := f.fallbacks.DoChan(fmt.Sprint(route.Interface, " ", route.Local, route.Remote, class), func() (any, error) {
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
		p := result.Val.(provider.Path)
		p.InfiniBand, p.Components = new(*p.InfiniBand), slices.Clone(p.Components)
		p.Notes = append(slices.Clip(p.Notes), fmt.Sprintf("this is the kernel's one path, and its switches are unknown: %v", why))
		return []provider.Path{p}, nil
	}
}

// Check goes by the local port's state and by what its session has learned. It
// sends nothing.
func (f *fabric) Check(_ context.Context, p provider.Path) error {
	at := port{p.Device, p.Port}
	if err := f.checkLocal(at, p.InfiniBand.SourceLID); err != nil {
		return err
	}
	if s := f.touch(at); s != nil {
		return s.Check(p)
	}
	return nil
}

func (f *fabric) checkLocal(at port, lid uint16) error {
	f.statMu.Lock()
	defer f.statMu.Unlock()
	if s := f.stats[at]; s.Active && s.Owns(lid) && time.Since(s.at) < statLifetime {
		return nil
	}
	info, err := f.stat(at.device, at.number)
	if err != nil {
		return nil // without libibumad, nothing is known against the path
	}
	if f.stats == nil {
		f.stats = map[port]portStat{}
	}
	f.stats[at] = portStat{info, time.Now()}
	switch {
	case !info.Active:
		return fmt.Errorf("%w: port %d of %s is down", verbs.ErrStalePath, at.number, at.device)
	case !info.Owns(lid):
		return fmt.Errorf("%w: port %d of %s no longer has LID %d; list the paths again", verbs.ErrStalePath, at.number, at.device, lid)
	}
	return nil
}
