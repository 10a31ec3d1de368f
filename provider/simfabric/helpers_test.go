package simfabric_test

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"io"
	"net/netip"
	"runtime/debug"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var kinds = []simfabric.Kind{simfabric.Ethernet, simfabric.InfiniBand}

// onBoth runs test in virtual time on each kind of fabric.
func onBoth(t *testing.T, test func(*testing.T, simfabric.Config)) {
	for _, kind := range kinds {
		bubble(t, kind.String(), func(t *testing.T) { test(t, simfabric.Config{Kind: kind}) })
	}
}

// bubble runs a subtest in virtual time.
func bubble(t *testing.T, name string, test func(*testing.T)) {
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

var factor = flag.Int("scale", 1, "multiply the numbers of seeds and phases by this")

// scale returns how many seeds or phases to run in place of n.
func scale(n int) int { return lighter(n) * *factor }

// lighter returns n, or an eighth of it under the race detector, which is slow.
func lighter(n int) int {
	if info, _ := debug.ReadBuildInfo(); slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		return max(n/8, 1)
	}
	return n
}

// A rig is a fabric with two hosts, of which a dials b.
type rig struct {
	*simfabric.Fabric
	a, b *simfabric.Host
}

func pair(tb testing.TB, cfg simfabric.Config, rails int) rig {
	f, a, b := simfabric.Pair(cfg, rails)
	tb.Cleanup(f.Close)
	return rig{f, a, b}
}

// tree puts a and b on two leaves that are joined by spines.
func tree(tb testing.TB, cfg simfabric.Config, spines int) rig {
	f := simfabric.FatTree(cfg, 2, spines)
	tb.Cleanup(f.Close)
	r := rig{f, f.Host("a"), f.Host("b")}
	r.a.AddDevice().AddPort(f.Switch("leaf1"))
	r.b.AddDevice().AddPort(f.Switch("leaf2"))
	return r
}

func verbsOf(h *simfabric.Host) verbs.DatagramProvider {
	return h.Providers()[0].(verbs.DatagramProvider)
}

// at returns an address on a host's ith port.
func at(h *simfabric.Host, i int, port uint16) netip.AddrPort {
	return netip.AddrPortFrom(h.Port(i).Addr(), port)
}

// uplink returns the link of a's first port.
func (r rig) uplink() *simfabric.Link { return r.a.Port(0).Link() }

func (r rig) streams() conntest.Setup {
	return conntest.Setup{
		Network: verbsOf(r.a).Network(), Address: at(r.b, 0, 0).String(),
		Dialer: conn.Dialer{Providers: r.a.Providers()}, Listen: conn.ListenConfig{Providers: r.b.Providers()},
	}
}

// within is streams with a failure timeout at both ends.
func (r rig) within(timeout time.Duration) conntest.Setup {
	s := r.streams()
	s.Dialer.FailureTimeout, s.Listen.FailureTimeout = timeout, timeout
	return s
}

func (r rig) paths(t *testing.T, remote netip.AddrPort, class qos.Class) []provider.Path {
	t.Helper()
	paths, err := verbsOf(r.a).Paths(t.Context(), verbs.Query{Remote: remote, Class: class})
	require.NoError(t, err)
	return paths
}

// onPath is a conn.PathSource of one path.
type onPath provider.Path

func (p onPath) Plan(context.Context, conn.PathRequest) (conn.PathPlan, error) {
	return conn.PathPlan{Paths: []provider.Path{provider.Path(p)}}, nil
}

// send writes data and ends the stream.
func send(c *conn.Conn, data []byte) error {
	if err := conntest.WriteInPieces(c, data, 64<<10); err != nil {
		return err
	}
	return c.CloseWrite()
}

// exchange sends n bytes each way at once, and closes both ends.
func exchange(t *testing.T, client, server *conn.Conn, n int) {
	t.Helper()
	up, down := conntest.Bytes(1, n), conntest.Bytes(2, n)
	var g errgroup.Group
	g.Go(func() error { return send(client, up) })
	g.Go(func() error { return send(server, down) })
	g.Go(func() error { return expect(server, up) })
	g.Go(func() error { return expect(client, down) })
	require.NoError(t, g.Wait())
	g.Go(client.Close)
	g.Go(server.Close)
	require.NoError(t, g.Wait())
}

// expect reads r to its end, which must hold want.
func expect(r io.Reader, want []byte) error {
	got, err := io.ReadAll(r)
	if err == nil && !bytes.Equal(got, want) {
		err = fmt.Errorf("got %d bytes that are not the %d that were sent", len(got), len(want))
	}
	return err
}

// transfer is exchange on a new connection.
func transfer(t *testing.T, s conntest.Setup, n int) {
	t.Helper()
	client, server := s.Pair(t)
	exchange(t, client, server, n)
}

// A probe sends numbered datagrams, which nothing repeats or puts in order.
type probe struct {
	t        *testing.T
	from, to verbs.DatagramQP
	dest     verbs.Destination
}

func listenDatagram(t *testing.T, h *simfabric.Host, addr netip.AddrPort) verbs.DatagramQP {
	t.Helper()
	qp, err := verbsOf(h).ListenDatagram(addr, verbs.DatagramConfig{})
	require.NoError(t, err)
	t.Cleanup(func() { _ = qp.Close() })
	return qp
}

func newProbe(t *testing.T, from, to *simfabric.Host) *probe {
	t.Helper()
	p := &probe{t: t, from: listenDatagram(t, from, at(from, 0, 0)), to: listenDatagram(t, to, at(to, 0, 0))}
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
	stop, err := verbsOf(h).Watch(func(c verbs.Change) {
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
