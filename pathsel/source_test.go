package pathsel_test

import (
	"context"
	"io"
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

func TestRequireSharesListings(t *testing.T) {
	inWorld(t, rails(1), conn.ListenConfig{}, func(t *testing.T, w *world) {
		source := w.Require(qos.Requirements{MaxLatency: time.Second})
		plan := func(ctx context.Context, redial bool) error {
			_, err := source.Plan(ctx, conn.PathRequest{Network: "rdma", Address: w.address, Redial: redial})
			return err
		}
		// listings counts the listings that step causes, each of which opens one probe.
		listings := func(step func()) int {
			before := w.Stats().ConnectRequests
			step()
			return w.Stats().ConnectRequests - before
		}
		dial := func() { assert.NoError(t, plan(t.Context(), false)) }
		redial := func() { assert.NoError(t, plan(t.Context(), true)) }
		together := func(step func()) func() {
			return func() {
				var wg sync.WaitGroup
				for range 20 {
					wg.Go(step)
				}
				wg.Wait()
			}
		}

		assert.Equal(t, 1, listings(together(dial)))
		time.Sleep(5*time.Second - time.Nanosecond)
		assert.Equal(t, 0, listings(dial))
		time.Sleep(time.Nanosecond)
		assert.Equal(t, 1, listings(dial))
		assert.Equal(t, 1, listings(together(redial)))
		assert.Equal(t, 0, listings(dial))

		// A dial waits for a redial's listing, and shares its failure. A later dial
		// gets neither that failure nor the earlier plan.
		link := w.a.Port(0).Link()
		link.Cut()
		failed := make(chan error, 1)
		go func() { failed <- plan(t.Context(), true) }()
		synctest.Wait()
		err := plan(t.Context(), false)
		require.ErrorAs(t, err, new(*pathsel.NoPathError))
		assert.Same(t, err, <-failed)
		link.Mend()
		assert.Equal(t, 1, listings(dial))

		// A cancelled redial leaves the plan as it was.
		link.Impair(simfabric.Faults{Delay: time.Millisecond})
		ctx, cancel := context.WithTimeout(t.Context(), time.Microsecond)
		defer cancel()
		require.ErrorIs(t, plan(ctx, true), context.DeadlineExceeded)
		synctest.Wait()
		assert.Equal(t, 0, listings(dial))

		// Cancelling the dial that began a listing does not fail those that wait for it.
		time.Sleep(5 * time.Second)
		ctx, cancel = context.WithTimeout(t.Context(), time.Microsecond)
		defer cancel()
		go func() { failed <- plan(ctx, false) }()
		synctest.Wait()
		together(dial)()
		require.ErrorIs(t, <-failed, context.DeadlineExceeded)
	})
}

func TestRequire(t *testing.T) {
	inWorld(t, rails(2), conn.ListenConfig{}, func(t *testing.T, w *world) {
		slow, quick := w.a.Port(0), w.a.Port(1)
		slow.Link().Impair(simfabric.Faults{Delay: time.Millisecond})
		source := pathsel.Require(qos.Requirements{MaxLatency: time.Millisecond})
		assert.Equal(t, quick.Addr(), w.dialAndEcho(source).Path.Local)

		before := w.Stats().ConnectRequests
		for range 50 {
			w.dialAndEcho(source)
		}
		assert.Equal(t, 50, w.Stats().ConnectRequests-before, "the dials share a listing")

		quick.Link().Cut()
		time.Sleep(5 * time.Second)
		d := w.dialer(source)
		_, err := d.Dial("rdma", w.address)
		require.ErrorAs(t, err, new(*pathsel.NoPathError))
		require.ErrorContains(t, err, "MaxLatency: 2.01ms (measured) is 1.01ms over 1ms")

		// The dialed address is unreachable, but the listener's other address is remembered.
		quick.Link().Mend()
		slow.Link().Cut()
		assert.Equal(t, quick.Addr(), w.dialAndEcho(source).Path.Local)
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
			time.Sleep(time.Minute) // idle time allows no burst later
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

func TestKeptPathGoesStale(t *testing.T) {
	for name, c := range map[string]struct {
		build  func() *simfabric.Fabric
		change func(*world)
	}{
		"the peer's LID":  {subnet(1), func(w *world) { w.b.Port(0).ChangeLID() }},
		"our LID":         {subnet(1), func(w *world) { w.a.Port(0).ChangeLID() }},
		"the route":       {subnet(1), (*world).Reroute},
		"the peer's link": {subnet(1), func(w *world) { w.b.Port(0).Link().Down() }},
		"our address":     {rails(2), func(w *world) { w.a.Port(0).RemoveAddr(w.a.Port(0).Addr()) }},
		"our device":      {rails(2), func(w *world) { w.a.Port(0).Device().Remove() }},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, c.build, conn.ListenConfig{}, func(t *testing.T, w *world) {
				d := w.dialer(pathsel.Use(w.list()[0]))
				dialAndEcho(t, d, "rdma", w.address)
				c.change(w)
				_, err := d.Dial("rdma", w.address)
				require.ErrorIs(t, err, conn.ErrStalePath)
			})
		})
	}
}

func TestRequireOutlivesAStaleListing(t *testing.T) {
	inWorld(t, subnet(1), conn.ListenConfig{}, func(t *testing.T, w *world) {
		source := pathsel.Require(qos.Requirements{})
		w.dialAndEcho(source)
		w.b.Port(0).ChangeLID()
		time.Sleep(time.Second)
		assert.GreaterOrEqual(t, w.dialAndEcho(source).Path.InfiniBand.DestinationLID, w.b.Port(0).LID())
	})
}
