package pathsel_test

import (
	"net/netip"
	"slices"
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
				// The resolver makes a global channel on first use, which must happen outside synctest.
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
		w.dialAndEcho(pathsel.Use(paths[3]))
		time.Sleep(time.Second)
		synctest.Wait() // the close has sent its last packets from the background
		w.Filter(nil)
		assert.NotZero(t, paths[3].FlowLabel)
		assert.Equal(t, map[uint32]bool{paths[3].FlowLabel: true}, labels)
	})
}
