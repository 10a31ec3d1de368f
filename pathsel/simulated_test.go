package pathsel_test

import (
	"context"
	"io"
	"iter"
	"net/netip"
	"os"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A world is a simulated fabric on which host a looks for paths to an echo
// server on host b.
type world struct {
	*simfabric.Fabric
	pathsel.Config
	t       *testing.T
	a, b    *simfabric.Host
	server  *echoServer
	address string
}

func inWorld(t *testing.T, build func() *simfabric.Fabric, lc conn.ListenConfig, test func(*testing.T, *world)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		f := build()
		t.Cleanup(f.Close)
		w := &world{Fabric: f, t: t, a: f.Host("a"), b: f.Host("b")}
		w.Providers, lc.Providers = w.a.Providers(), w.b.Providers()
		w.server, w.address = serveEcho(t, lc, "rdma", ":7471"), netip.AddrPortFrom(w.b.Port(0).Addr(), 7471).String()
		test(t, w)
	})
}

// hop is the delay of each link.
const hop = 5 * time.Microsecond

func rails(n int) func() *simfabric.Fabric {
	return func() *simfabric.Fabric {
		f, _, _ := simfabric.Pair(simfabric.Config{Faults: simfabric.Faults{Delay: hop}}, n)
		return f
	}
}

func (w *world) list() []provider.Path {
	w.t.Helper()
	paths, err := w.Enumerate(w.t.Context(), "rdma", w.address)
	require.NoError(w.t, err)
	return paths
}

func (w *world) choose(need qos.Requirements) []provider.Path {
	w.t.Helper()
	chosen, err := pathsel.Select(w.list(), need)
	require.NoError(w.t, err)
	return chosen
}

func (w *world) dialer(paths conn.PathSource) conn.Dialer {
	return conn.Dialer{Providers: w.a.Providers(), Paths: paths}
}

func (w *world) converse(paths conn.PathSource) conn.Info {
	w.t.Helper()
	return converse(w.t, w.dialer(paths), "rdma", w.address)
}

// reached returns the peer's addresses at which paths are known to arrive.
func reached(paths []provider.Path) (addrs []string) {
	for _, p := range paths {
		if p.Reachable.Value {
			addrs = append(addrs, p.Remote.Addr().String())
		}
	}
	slices.Sort(addrs)
	return slices.Compact(addrs)
}

func TestPeersAddresses(t *testing.T) {
	first, second, third := "10.1.0.2", "10.2.0.2", "10.3.0.2"
	names := conntest.NameServer{Addrs: []netip.Addr{netip.MustParseAddr(first), netip.MustParseAddr(third)}}
	for name, c := range map[string]struct {
		advertise conn.Advertise
		arrange   func(*world)
		want      []string
	}{
		"advertised":   {want: []string{first, second, third}},
		"limited":      {advertise: conn.Advertise{Only: []netip.Prefix{netip.MustParsePrefix("10.3.0.0/16")}}, want: []string{first, third}},
		"off":          {advertise: conn.Advertise{Off: true}, want: []string{first}},
		"not probed":   {advertise: conn.Advertise{RefuseProbes: true}, want: []string{first}},
		"ignored":      {arrange: func(w *world) { w.IgnoreAdvertised = true }, want: []string{first}},
		"the caller's": {advertise: conn.Advertise{Off: true}, arrange: func(w *world) { w.Addrs = []netip.Addr{w.b.Port(1).Addr()} }, want: []string{first, second}},
		"from DNS": {
			advertise: conn.Advertise{Off: true}, want: []string{first, third},
			arrange: func(w *world) { w.Resolver, w.address = names.Resolver(), "storage.test.:7471" },
		},
	} {
		t.Run(name, func(t *testing.T) {
			if name == "from DNS" {
				// The resolver keeps a channel for good, which must not be a bubble's.
				_, err := names.Resolver().LookupHost(t.Context(), "storage.test.")
				require.NoError(t, err)
			}
			inWorld(t, rails(3), conn.ListenConfig{Advertise: c.advertise}, func(t *testing.T, w *world) {
				if c.arrange != nil {
					c.arrange(w)
				}
				paths := w.list()
				assert.Equal(t, c.want, reached(paths))
				assert.Equal(t, !c.advertise.RefuseProbes, paths[0].Latency.Known())
				assert.Zero(t, w.server.accepted.Load())
			})
		})
	}
}

func TestAdvertisedAddressOfAnotherHostIsNotUsed(t *testing.T) {
	inWorld(t, rails(2), conn.ListenConfig{}, func(t *testing.T, w *world) {
		other := w.Host("c").AddDevice().AddPort(w.Switch("rail2"))
		serveEcho(t, conn.ListenConfig{Providers: w.Host("c").Providers()}, "rdma", ":7471")
		require.Len(t, reached(w.list()), 2)
		other.AddAddr(w.b.Port(1).Addr()) // b still advertises it, for a moment
		synctest.Wait()
		paths := w.list()
		assert.Equal(t, []string{"10.1.0.2"}, reached(paths))
		assert.True(t, slices.ContainsFunc(paths, func(p provider.Path) bool {
			return p.Remote.Addr().String() == "10.2.0.2" && p.Reachable.Source == qos.Measured
		}), "the address was tried")
	})
}

func TestFarEndCanBeTheSinglePoint(t *testing.T) {
	feeds := conn.Advertise{Labels: []qos.Label{
		{Kind: "power", Name: "p1", Interface: "sim0p1"}, {Kind: "power", Name: "p1", Interface: "sim1p1"},
		{Kind: "power", Name: "p2", Interface: "sim2p1"}, {Kind: "rack", Name: "r9"},
	}}
	inWorld(t, rails(3), conn.ListenConfig{Advertise: feeds}, func(t *testing.T, w *world) {
		assert.Equal(t, []string{"10.1.0.2", "10.3.0.2"}, reached(w.choose(qos.Requirements{Survive: "power"})))
		_, err := pathsel.Select(w.list(), qos.Requirements{Survive: "rack"})
		assert.ErrorContains(t, err, `every acceptable path depends on rack "r9"`)
	})
}

func TestMeasuredFigures(t *testing.T) {
	inWorld(t, rails(1), conn.ListenConfig{}, func(t *testing.T, w *world) {
		w.a.Port(0).Link().To(w.a.Port(0)).Impair(simfabric.Faults{Delay: 200 * time.Microsecond, Rate: 50 * qos.Mbps})
		p := w.list()[0]
		assert.InEpsilon(t, 200*time.Microsecond+3*hop, p.Latency.Value, 0.2)
		assert.Equal(t, reported(100*qos.Gbps), p.Bandwidth)

		w.Probe = pathsel.ProbeUnknownBandwidth
		assert.Equal(t, reported(100*qos.Gbps), w.list()[0].Bandwidth)
	})
	inWorld(t, rails(1), conn.ListenConfig{}, func(t *testing.T, w *world) {
		w.a.Port(0).Link().Impair(simfabric.Faults{Rate: 200 * qos.Mbps})
		w.b.Port(0).Link().From(w.b.Port(0)).Impair(simfabric.Faults{Rate: 50 * qos.Mbps, Queue: time.Second})
		w.Probe = pathsel.ProbeBandwidth
		p := w.list()[0]
		assert.Equal(t, qos.Measured, p.Bandwidth.Source, p.Notes)
		assert.InEpsilon(t, 50e6, float64(p.Bandwidth.Value), 0.1, "the slower direction counts")
	})
}

func TestProbesNeverSurface(t *testing.T) {
	var seen sync.Map
	lc := conn.ListenConfig{Trace: &conn.Trace{Connected: func(conn.Info) { seen.Store("connected", nil) }}}
	inWorld(t, rails(2), lc, func(t *testing.T, w *world) {
		var wg sync.WaitGroup
		for range 20 {
			wg.Go(func() {
				paths, err := w.Enumerate(t.Context(), "rdma", w.address)
				assert.NoError(t, err)
				assert.Len(t, reached(paths), 2)
			})
		}
		wg.Wait()
		time.Sleep(time.Minute)
		assert.Zero(t, w.server.accepted.Load())
		_, traced := seen.Load("connected")
		assert.False(t, traced)
		w.converse(nil)
		assert.EqualValues(t, 1, w.server.accepted.Load())
	})
}

func TestProbesPassAFullBacklog(t *testing.T) {
	inWorld(t, rails(1), conn.ListenConfig{}, func(t *testing.T, w *world) {
		l, err := (&conn.ListenConfig{Providers: w.b.Providers(), Backlog: 1}).Listen(t.Context(), "rdma", ":7472")
		require.NoError(t, err)
		defer l.Close()
		w.address = "10.1.0.2:7472"
		d := w.dialer(nil)
		c, err := d.Dial("rdma", w.address)
		require.NoError(t, err)
		defer c.Close()
		assert.Equal(t, qos.Measured, w.list()[0].Latency.Source)
	})
}

func TestRequire(t *testing.T) {
	inWorld(t, rails(2), conn.ListenConfig{}, func(t *testing.T, w *world) {
		slow, quick := w.a.Port(0), w.a.Port(1)
		slow.Link().Impair(simfabric.Faults{Delay: time.Millisecond})
		source := pathsel.Require(qos.Requirements{MaxLatency: time.Millisecond})
		assert.Equal(t, quick.Addr(), w.converse(source).Path.Local)

		before := w.Stats().ConnectRequests
		for range 50 {
			w.converse(source)
		}
		assert.Equal(t, 50, w.Stats().ConnectRequests-before, "the dials share a listing")

		quick.Link().Cut()
		time.Sleep(5 * time.Second)
		d := w.dialer(source)
		_, err := d.Dial("rdma", w.address)
		require.ErrorAs(t, err, new(*pathsel.NoPathError))
		require.ErrorContains(t, err, "MaxLatency: 2.01ms (measured) is 1.01ms over 1ms")

		// The address that is dialed has gone, and the listener is remembered.
		quick.Link().Mend()
		slow.Link().Cut()
		assert.Equal(t, quick.Addr(), w.converse(source).Path.Local)
	})
}

func TestEndpoints(t *testing.T) {
	inWorld(t, subnet(1), conn.ListenConfig{}, func(t *testing.T, w *world) {
		l, err := (&conn.ListenConfig{Providers: w.b.Providers()}).ListenEndpoint(t.Context(), "ib", ":7472")
		require.NoError(t, err)
		defer l.Close()
		requests := make(chan string, 100)
		go func() {
			for {
				r, err := l.Next(t.Context())
				if err != nil {
					return
				}
				requests <- string(r.PrivateData[:5])
				if e, err := r.Accept(t.Context(), conn.EndpointConfig{}); err == nil {
					defer e.Close()
				}
			}
		}()
		w.address = netip.AddrPortFrom(w.b.Port(0).Addr(), 7472).String()
		dial := func(paths conn.PathSource) provider.Path {
			d := w.dialer(paths)
			e, err := d.DialEndpoint(t.Context(), "ib", w.address, conn.EndpointConfig{PrivateData: []byte("hello")})
			require.NoError(t, err)
			defer e.Close()
			assert.Equal(t, "hello", <-requests, "probes are not requests")
			return e.Info().Path
		}
		last := w.list()[15]
		assert.Equal(t, last.String(), dial(pathsel.Use(last)).String())

		source := pathsel.Require(qos.Requirements{MaxLatency: time.Millisecond, Class: qos.Bulk})
		assert.EqualValues(t, 11, dial(source).InfiniBand.ServiceLevel)
		w.b.Port(0).ChangeLID()
		time.Sleep(time.Second)
		assert.GreaterOrEqual(t, dial(source).InfiniBand.DestinationLID, w.b.Port(0).LID())
	})
}

func TestFlowLabelsAreFurtherPaths(t *testing.T) {
	inWorld(t, rails(1), conn.ListenConfig{}, func(t *testing.T, w *world) {
		w.FlowLabels = 3
		paths := w.list()
		require.Len(t, paths, 4)
		_, err := pathsel.Select(paths, qos.Requirements{Survive: qos.Switch})
		require.Error(t, err)
		labels := map[uint32]bool{}
		w.Filter(func(p simfabric.Packet) (pass simfabric.Verdict) {
			if p.Type == simfabric.Data {
				labels[p.FlowLabel] = true
			}
			return pass
		})
		w.converse(pathsel.Use(paths[3]))
		w.Filter(nil)
		assert.NotZero(t, paths[3].FlowLabel)
		assert.Equal(t, map[uint32]bool{paths[3].FlowLabel: true}, labels)
	})
}

func TestWatch(t *testing.T) {
	inWorld(t, rails(2), conn.ListenConfig{}, func(t *testing.T, w *world) {
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
		defer cancel()
		next, stop := iter.Pull(w.Watch(ctx, "rdma", w.address))
		defer stop()
		after := func(change func(), within time.Duration, want ...string) pathsel.Update {
			t.Helper()
			start := time.Now()
			change()
			u, ok := next()
			require.True(t, ok)
			assert.Equal(t, want, reached(u.Paths))
			assert.Less(t, time.Since(start), within)
			return u
		}
		const announced, silent = time.Second, 13 * time.Second
		first, second := w.a.Port(0).Link(), w.a.Port(1).Link()
		u := after(func() {}, announced, "10.1.0.2", "10.2.0.2")
		assert.Equal(t, u.Paths, u.Added)
		after(second.Down, announced, "10.1.0.2")
		after(second.Up, announced, "10.1.0.2", "10.2.0.2")
		u = after(first.Cut, silent, "10.2.0.2")
		require.Len(t, u.Changed, 1)
		assert.ErrorIs(t, u.Changed[0].Err, conn.ErrUnreachable)
		after(first.Mend, silent, "10.1.0.2", "10.2.0.2")
		u = after(func() { second.Impair(simfabric.Faults{Delay: time.Millisecond}) }, silent, "10.1.0.2", "10.2.0.2")
		assert.Len(t, u.Changed, 1)
		_, ok := next()
		assert.False(t, ok, "nothing more changed")
	})
}

func TestServiceRate(t *testing.T) {
	const rate, size = 8 * qos.Mbps, 2_000_000
	inWorld(t, rails(1), conn.ListenConfig{}, func(t *testing.T, w *world) {
		l, err := (&conn.ListenConfig{Providers: w.b.Providers()}).Listen(t.Context(), "rdma", ":7472")
		require.NoError(t, err)
		defer l.Close()
		d := w.dialer(pathsel.Require(qos.Requirements{ServiceRate: rate}))
		capped, err := d.Dial("rdma", "10.1.0.2:7472")
		require.NoError(t, err)
		peer := conntest.Accept(t, l.(*conn.Listener))

		data := conntest.Bytes(1, size)
		for _, way := range []struct {
			from io.Writer
			to   io.Reader
		}{{capped, peer}, {peer, capped}} {
			time.Sleep(time.Minute) // idling earns nothing
			start, got := time.Now(), make([]byte, size)
			var wg sync.WaitGroup
			wg.Go(func() { assert.NoError(t, conntest.WriteInPieces(way.from, data, 100_000)) })
			_, err := io.ReadFull(way.to, got)
			wg.Wait()
			require.NoError(t, err)
			require.True(t, slices.Equal(data, got))
			assert.InEpsilon(t, 2*time.Second, time.Since(start), 0.02)
		}

		require.NoError(t, capped.SetWriteDeadline(time.Now().Add(100*time.Millisecond)))
		n, err := capped.Write(data)
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		require.NoError(t, capped.Close())
		conntest.RequireStream(t, peer, data[:n])
	})
}

func TestServiceRateKeepsConnsPromises(t *testing.T) {
	f, a, b := simfabric.Pair(simfabric.Config{}, 1)
	t.Cleanup(f.Close)
	config := pathsel.Config{Probe: pathsel.ProbeNothing}
	conntest.Nettest(t, conntest.Setup{
		Network: "rdma", Address: "10.1.0.2:0", Listen: conn.ListenConfig{Providers: b.Providers()},
		Dialer: conn.Dialer{Providers: a.Providers(), Paths: config.Require(qos.Requirements{ServiceRate: 200 * qos.Mbps})},
	})
}
