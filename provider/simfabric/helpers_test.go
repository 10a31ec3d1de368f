package simfabric_test

import (
	"context"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/simtest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func listPaths(t *testing.T, r simtest.Rig, remote netip.AddrPort, class qos.Class) []provider.Path {
	t.Helper()
	paths, err := simtest.Provider(r.A).Paths(t.Context(), verbs.Query{Remote: remote, Class: class})
	require.NoError(t, err)
	return paths
}

// onPath is a conn.PathSource of one path.
type onPath provider.Path

func (p onPath) Plan(context.Context, conn.PathRequest) (conn.PathPlan, error) {
	return conn.PathPlan{Paths: []provider.Path{provider.Path(p)}}, nil
}

// A probe sends numbered datagrams, which nothing repeats or puts in order.
type probe struct {
	t        *testing.T
	from, to verbs.DatagramQP
	dest     verbs.Destination
}

func listenDatagram(t *testing.T, h *simfabric.Host, addr netip.AddrPort) verbs.DatagramQP {
	t.Helper()
	qp, err := simtest.Provider(h).ListenDatagram(addr, verbs.DatagramConfig{})
	require.NoError(t, err)
	t.Cleanup(func() { _ = qp.Close() })
	return qp
}

func newProbe(t *testing.T, from, to *simfabric.Host) *probe {
	t.Helper()
	p := &probe{t: t, from: listenDatagram(t, from, simtest.Addr(from, 0, 0)), to: listenDatagram(t, to, simtest.Addr(to, 0, 0))}
	var err error
	p.dest, _, err = p.from.Resolve(t.Context(), p.to.Addr(), nil)
	require.NoError(t, err)
	return p
}

// run sends n datagrams of the given size, gap apart. It returns the numbers of
// those that arrive within a second of the last, and how long each took.
func (p *probe) run(n, size int, gap time.Duration) (order []int, took []time.Duration) {
	start, buf := time.Now(), make([]byte, size)
	require.NoError(p.t, p.to.SetReadDeadline(start.Add(time.Duration(n)*gap+time.Second)))
	var wg sync.WaitGroup
	wg.Go(func() {
		for {
			d, err := p.to.Receive(nil)
			if err != nil {
				return
			}
			order, took = append(order, int(d.Imm)), append(took, time.Since(start)-time.Duration(d.Imm)*gap)
		}
	})
	for i := range n {
		require.NoError(p.t, p.from.Send(p.dest, buf, uint32(i), true))
		time.Sleep(gap)
	}
	wg.Wait()
	return order, took
}

// passes reports whether a datagram gets through.
func (p *probe) passes() bool {
	order, _ := p.run(1, 8, 0)
	return len(order) == 1
}

// watch returns a function that gives the changes that h has been told of since
// it was last called.
func watch(t *testing.T, h *simfabric.Host) func() []verbs.Change {
	var mu sync.Mutex
	var changes []verbs.Change
	stop, err := simtest.Provider(h).Watch(func(c verbs.Change) {
		mu.Lock()
		defer mu.Unlock()
		changes = append(changes, c)
	})
	require.NoError(t, err)
	t.Cleanup(stop)
	return func() (since []verbs.Change) {
		time.Sleep(200 * time.Millisecond) // for a subnet's traps to take effect
		mu.Lock()
		defer mu.Unlock()
		since, changes = changes, nil
		return since
	}
}
