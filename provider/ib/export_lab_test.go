//go:build lab && linux

package ib

import (
	"context"
	"net/netip"
	"testing"

	"github.com/rdmaconn/rdmaconn/internal/test/lab/ibfabric"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// OnIbsim returns Adapters with a table in place of IPoIB, which ibsim lacks. It
// gives the source and the destination GID for each of the peer's addresses.
func OnIbsim(t *testing.T, gids map[netip.Addr][2]netip.Addr) verbs.Provider {
	subnets.devices = func() ([]provider.Device, error) {
		return []provider.Device{{Name: ibfabric.Device, Port: 1, Interface: "ib0", Up: true}}, nil
	}
	t.Cleanup(CloseIdle)
	return &resolved{adapters, gids}
}

type resolved struct {
	verbs.Provider
	gids map[netip.Addr][2]netip.Addr
}

func (r *resolved) Paths(ctx context.Context, q verbs.Query) ([]provider.Path, error) {
	ends := r.gids[q.Remote.Addr()]
	p := route
	p.Provider, p.Device, p.Remote = r, ibfabric.Device, q.Remote
	p.InfiniBand = &provider.InfiniBandPath{SourceGID: ends[0], DestinationGID: ends[1], PartitionKey: 0xffff}
	return subnets.Paths(ctx, p, q.Class)
}

// Check is what the provider asks before it dials a path.
func Check(ctx context.Context, p provider.Path) error { return subnets.Check(ctx, p) }
