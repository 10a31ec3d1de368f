package ib

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/umad"
	"github.com/rdmaconn/rdmaconn/internal/topology/sa"
	"github.com/rdmaconn/rdmaconn/internal/topology/sa/responder"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	here, there = netip.MustParseAddr("fe80::1"), netip.MustParseAddr("fe80::2")

	route = provider.Path{
		Device: "mlx5_0", Port: 1, Interface: "ib0",
		Local: netip.MustParseAddr("10.0.0.1"), Remote: netip.MustParseAddrPort("10.0.0.2:7471"),
		InfiniBand: &provider.InfiniBandPath{SourceGID: here, DestinationGID: there, PartitionKey: 0x8001},
	}
)

// A host is a simulated host that is cabled directly to one peer.
type host struct {
	*fabric
	sa                   *responder.Responder
	queue                atomic.Pointer[sa.Queue]
	linkChanged          atomic.Value
	lid                  atomic.Uint32
	silent               atomic.Bool
	opens, kernelQueries atomic.Int32
}

func (*host) Ports() []responder.Port {
	return []responder.Port{
		{NodeGUID: 1, Number: 1, LID: 4, LMC: 1, GID: here, Rate: 100 * qos.Gbps, MTU: 4096, PeerLID: 8, PeerNumber: 1},
		{NodeGUID: 2, Number: 1, LID: 8, LMC: 1, GID: there, Rate: 100 * qos.Gbps, MTU: 4096, PeerLID: 4, PeerNumber: 1},
	}
}

func (*host) OutPort(uint16, uint16) uint8 { return samad.NoPort }

func (*host) Policy(serviceID uint64, qosClass uint16) responder.Policy {
	if serviceID != sa.ServiceID(route.Remote.Port()) {
		return responder.Policy{}
	}
	return responder.Policy{ServiceLevel: uint8(qosClass)}
}

func (h *host) subscribed() bool {
	synctest.Wait()
	return len(h.sa.Subscribers(samad.TrapPortDown)) > 0
}

func (h *host) list(t *testing.T) []provider.Path {
	t.Helper()
	paths, err := h.Paths(t.Context(), route, qos.Bulk)
	require.NoError(t, err)
	return paths
}

// simulate runs test in virtual time. It fails if a goroutine outlives closeUnused.
func simulate(t *testing.T, test func(*testing.T, *host)) {
	synctest.Test(t, func(t *testing.T) {
		h := new(host)
		h.lid.Store(4)
		h.sa = responder.New(h, func(_ uint16, mad []byte) { h.queue.Load().Deliver(mad) })
		h.fabric = &fabric{system: system{
			devices: func() ([]provider.Device, error) {
				return []provider.Device{{Name: "mlx5_0", Port: 1, Interface: "ib0", Up: true}, {Name: "mlx5_0", Port: 2}}, nil
			},
			kernelPath: func(_ context.Context, p provider.Path, _ qos.Class) (provider.Path, error) {
				h.kernelQueries.Add(1)
				time.Sleep(time.Millisecond)
				p.InfiniBand = &provider.InfiniBandPath{SourceLID: 4, DestinationLID: 8}
				return p, nil
			},
			watchLinks: func(notify func(verbs.Change)) (func(), error) {
				h.linkChanged.Store(notify)
				return func() {}, nil
			},
			open: func(string, int) (sa.Transport, error) {
				h.opens.Add(1)
				h.queue.Store(sa.NewQueue(func(mad []byte) error {
					if !h.silent.Load() {
						h.sa.Handle(4, mad)
					}
					return nil
				}))
				return h.queue.Load(), nil
			},
			stat: func(string, int) (umad.PortInfo, error) {
				return umad.PortInfo{LID: uint16(h.lid.Load()), LMC: 1, Active: h.lid.Load() != 0}, nil
			},
		}}
		defer func() { synctest.Wait(); h.closeUnused() }()
		test(t, h)
	})
}

func TestPathsComeFromTheSA(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		var wg sync.WaitGroup
		for range 1000 {
			wg.Go(func() { _, _ = h.Paths(t.Context(), route, qos.Bulk) })
		}
		wg.Wait()
		paths := h.list(t)
		require.Len(t, paths, 4)
		assert.Equal(t, route.Remote, paths[3].Remote)
		assert.EqualValues(t, 2, paths[3].InfiniBand.ServiceLevel)
		assert.EqualValues(t, 0x8001, paths[3].InfiniBand.PartitionKey)
		assert.Equal(t, 1, h.sa.Requests(samad.AttrPath))
		assert.EqualValues(t, 1, h.opens.Load())
	})
}

func TestWithoutUmadTheKernelsPathSaysSo(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		h.open = func(string, int) (sa.Transport, error) { return openUmad("no-such-device", 1) }
		h.stat = func(string, int) (umad.PortInfo, error) { return umad.Stat("no-such-device", 1) }
		var wg sync.WaitGroup
		for range 20 {
			wg.Go(func() { _, _ = h.Paths(t.Context(), route, qos.Bulk) })
		}
		paths := h.list(t)
		wg.Wait()
		require.Len(t, paths, 1)
		require.Len(t, paths[0].Notes, 1)
		assert.Contains(t, paths[0].Notes[0], "the kernel's one path, and its switches are unknown: no access to management datagrams: ")
		assert.EqualValues(t, 1, h.kernelQueries.Load())
		assert.NoError(t, h.Check(t.Context(), paths[0]))
	})
}

func TestKernelIsNotAskedWhatTheSAHasSettled(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		nowhere := route
		nowhere.InfiniBand = &provider.InfiniBandPath{SourceGID: here, DestinationGID: netip.MustParseAddr("fe80::3")}
		_, err := h.Paths(t.Context(), nowhere, 0)
		require.ErrorIs(t, err, verbs.ErrUnreachable)
		h.silent.Store(true)
		_, err = h.Paths(t.Context(), route, 0)
		require.True(t, verbs.Retryable(err))
		assert.Zero(t, h.kernelQueries.Load())
	})
}

func TestKernelIsAskedAtOnceIfNothingCanBeSent(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		h.open = func(string, int) (sa.Transport, error) {
			return sa.NewQueue(func([]byte) error { return syscall.EINVAL }), nil
		}
		for range 3 {
			start := time.Now()
			paths := h.list(t)
			assert.Less(t, time.Since(start), 10*time.Millisecond)
			require.Len(t, paths, 1)
			assert.Contains(t, paths[0].Notes[0], "nothing can be sent to it: invalid argument")
		}
	})
}

func TestSlowPortsHoldUpNoDeadlineAndNoWatcher(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		kept := h.list(t)[0]
		synctest.Wait()
		release := make(chan struct{})
		defer close(release)
		h.open = func(string, int) (sa.Transport, error) { <-release; return nil, umad.ErrUnavailable }
		h.stat = func(string, int) (umad.PortInfo, error) { <-release; return umad.PortInfo{}, syscall.EIO }

		other := route
		other.Port = 2
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		var wg sync.WaitGroup
		for range 500 {
			wg.Go(func() { assert.ErrorIs(t, h.Check(ctx, kept), context.DeadlineExceeded) })
			wg.Go(func() {
				_, err := h.Paths(ctx, other, 0)
				assert.ErrorIs(t, err, context.DeadlineExceeded)
			})
		}
		wg.Wait()
		assert.Len(t, h.list(t), 4, "the open session serves meanwhile")
		stop, err := h.Watch(func(verbs.Change) {})
		require.NoError(t, err)
		stop()
	})
}

func TestKeptPathIsCheckedWithoutAQuery(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		kept := h.list(t)[0]
		stale := func() bool {
			synctest.Wait()
			return errors.Is(h.Check(t.Context(), kept), verbs.ErrStalePath)
		}
		assert.False(t, stale())
		h.sa.Trap(samad.Notice{Trap: samad.TrapPortDown, GID: there})
		assert.True(t, stale())

		// The trap that announced the peer's return may be missed while the local link is down.
		flap := h.linkChanged.Load().(func(verbs.Change))
		flap(verbs.Change{Kind: verbs.LinkChanged, Interface: "eth0"})
		assert.True(t, stale())
		flap(verbs.Change{Kind: verbs.LinkChanged, Interface: "ib0"})
		assert.False(t, stale())

		h.closeUnused()
		for _, lid := range []uint32{12, 0, 4} {
			h.lid.Store(lid)
			time.Sleep(statLifetime)
			assert.Equal(t, lid != 4, stale())
		}
		assert.Equal(t, 1, h.sa.Requests(samad.AttrPath))
	})
}

func TestIdleSessionCloses(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		h.list(t)
		time.Sleep(idleTimeout - time.Second)
		assert.True(t, h.subscribed())
		time.Sleep(maintenanceInterval + time.Second)
		assert.False(t, h.subscribed())
		assert.Len(t, h.list(t), 4)
	})
}

func TestWatchKeepsEveryWorkingPortSubscribed(t *testing.T) {
	simulate(t, func(t *testing.T, h *host) {
		var changes atomic.Int32
		stop, err := h.Watch(func(verbs.Change) { changes.Add(1) })
		require.NoError(t, err)
		time.Sleep(2 * idleTimeout)
		h.closeUnused()
		assert.True(t, h.subscribed())
		assert.EqualValues(t, 1, h.opens.Load())

		// The device goes and comes back.
		require.NoError(t, h.queue.Load().Close())
		time.Sleep(2 * maintenanceInterval)
		assert.EqualValues(t, 2, h.opens.Load())

		changes.Store(0)
		h.sa.Trap(samad.Notice{Trap: samad.TrapPortDown, GID: there})
		time.Sleep(time.Second)
		assert.Positive(t, changes.Load())
		stop()
		stop()
		assert.False(t, h.subscribed())
	})
}
