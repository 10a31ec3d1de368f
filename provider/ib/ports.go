package ib

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// PathsToPort returns the paths from the ports of devices to another port. If only some of them
// have any, the paths have a note of the others.
func (f *fabric) PathsToPort(
	ctx context.Context, devices []provider.Device, to verbs.PortAddr, class qos.Class,
) ([]provider.Path, error) {
	var paths []provider.Path
	var errs []error
	for _, d := range devices {
		found, err := f.pathsFrom(ctx, d, to, class)
		if err != nil {
			errs = append(errs, fmt.Errorf("from port %d of %s: %w", d.Port, d.Name, err))
			continue
		}
		if len(paths) > 0 && paths[0].InfiniBand.DestinationGID != found[0].InfiniBand.DestinationGID {
			return nil, fmt.Errorf("%v is GID %v in one subnet of this host and GID %v in another; give the GID",
				to, paths[0].InfiniBand.DestinationGID, found[0].InfiniBand.DestinationGID)
		}
		paths = append(paths, found...)
	}
	if len(paths) == 0 || ctx.Err() != nil {
		return nil, cmp.Or(ctx.Err(), errors.Join(errs...), verbs.ErrNoDevice)
	}
	for i := range paths {
		for _, err := range errs {
			paths[i].Notes = append(paths[i].Notes, "no path is listed "+err.Error())
		}
	}
	return paths, nil
}

// pathsFrom returns at least one path from a local port, or an error.
func (f *fabric) pathsFrom(
	ctx context.Context, d provider.Device, to verbs.PortAddr, class qos.Class,
) ([]provider.Path, error) {
	local, err := f.stat(d.Name, d.Port)
	if err != nil {
		return nil, err
	}
	if !local.Active {
		return nil, fmt.Errorf("%w: the port is down", verbs.ErrUnreachable)
	}
	base := provider.Path{Device: d.Name, Port: d.Port}
	s, err := f.acquire(ctx, base)
	if err != nil {
		return nil, err
	}
	defer f.release(s)
	q, err := s.QueryFor(ctx, local.LID, to)
	if err != nil {
		return nil, err
	}
	q.QoSClass = class.QoSClass()
	return s.Paths(ctx, base, q)
}
