package pathsel_test

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/topology/cabling"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// over returns a path between ports of 400 Gb/s, which crosses the named cables of
// 100 Gb/s there and back.
func over(from, to, there, back string) provider.Path {
	p := rail(from, to, us, 100*g)
	for _, port := range slices.Clone(p.Components) {
		cabling.AddHostLink(&p, port, 400*g)
	}
	for i, names := range []string{there, back} {
		for name := range strings.FieldsSeq(names) {
			cable := part(qos.Fabric, qos.Cable, name)
			p.Components = append(p.Components, cable)
			p.Limits = append(p.Limits, provider.Limit{Component: cable, Return: i == 1, Rate: reported(100 * g)})
		}
	}
	return p
}

func with(source qos.Source, rate qos.Rate, paths ...provider.Path) []provider.Path {
	for i := range paths {
		paths[i].Bandwidth = qos.Figure[qos.Rate]{Value: rate, Source: source}
	}
	return paths
}

func unseen(from, to string) provider.Path {
	p := over(from, to, "", "")
	p.Bandwidth, p.MiddleUnseen = reported(400*g), true
	return p
}

func TestCapacityOf(t *testing.T) {
	type set = []provider.Path
	dead := over("c", "z", "3", "3")
	dead.Reachable.Source = qos.Measured
	for name, c := range map[string]struct {
		paths   set
		survive qos.Domains
		want    qos.Rate
	}{
		"a shared cable":       {set{over("a", "x", "1", "1"), over("b", "y", "1", "1")}, "", 100 * g},
		"shared only back":     {set{over("a", "x", "1", "3"), over("b", "y", "2", "3")}, "", 100 * g},
		"a shared fast port":   {set{over("a", "x", "1", "1"), over("a", "x", "2", "2")}, "", 200 * g},
		"the first blocks two": {set{over("a", "x", "1 2", ""), over("a", "x", "1", ""), over("a", "x", "2", "")}, "", 200 * g},
		"halves":               {set{over("a", "x", "1 2", ""), over("a", "x", "2 3", ""), over("a", "x", "3 1", "")}, "", 150 * g},
		"thirds": {
			set{over("a", "x", "1 2 3", ""), over("a", "x", "2 3 4", ""), over("a", "x", "3 4 1", ""), over("a", "x", "4 1 2", "")},
			"", 400 * g / 3,
		},
		"each narrow one way": {
			set{over("a", "x", "1", ""), over("a", "x", "", "1"), over("a", "x", "1", "")}, "", 400 * g,
		},
		"a lost port takes two": {
			set{over("a", "x", "1", "1"), over("a", "y", "2", "2"), over("b", "z", "3", "3")}, qos.Port, 100 * g,
		},
		"a cable lost on the way back": {set{over("a", "x", "1", "2"), over("b", "y", "2", "3")}, qos.Cable, 0},
		"an unreachable path":          {set{over("a", "x", "1", "1"), dead}, "", 100 * g},
		"a port of unknown rate":       {set{rail("a", "x", us, 10*g), rail("a", "y", us, 25*g)}, "", 25 * g},
		"configured above its links":   {with(qos.Configured, 500*g, over("a", "x", "1", "1")), "", 500 * g},
		"measured on one route twice":  {with(qos.Measured, 3*g, over("a", "x", "1", "1"), over("a", "x", "1", "1")), "", 3 * g},
		"measured on two routes":       {with(qos.Measured, 96*g, over("a", "x", "1", "1"), over("a", "x", "2", "2")), "", 192 * g},
		"configured, the middle unseen": {
			with(qos.Configured, g, unseen("a", "x"), unseen("a", "y"), unseen("a", "x")), "", g,
		},
	} {
		got := capacity(t, c.paths, c.survive)
		assert.Equal(t, qos.Figure[qos.Rate]{Value: c.want, Source: c.paths[0].Bandwidth.Source}, got.Bandwidth, name)
	}

	got := capacity(t, set{over("a", "x", "1", "1"), over("a", "y", "2", "2"), over("b", "z", "3", "3")}, qos.Port)
	assert.Equal(t, `[cable "3" at 100Gbps (reported)] local port "a" false`, fmt.Sprint(got.Bottlenecks, got.Lost, got.SharingUnseen))
	assert.True(t, capacity(t, set{unseen("a", "x"), unseen("b", "y")}, "").SharingUnseen)
	assert.True(t, capacity(t, set{rail("a", "x", us, g)}, "").SharingUnseen)
	assert.False(t, capacity(t, set{over("a", "x", "1", "1"), {}}, "").Bandwidth.Known())
	_, err := pathsel.CapacityOf(make(set, 9), "")
	require.ErrorContains(t, err, "over the limit of 8")
}

func TestSelectPassesOverTheBestPathIfItCollides(t *testing.T) {
	paths := []provider.Path{over("a", "x", "1 2", "1 2"), over("b", "y", "1", "1"), over("c", "z", "2", "2")}
	chosen, err := pathsel.Select(paths, parse(t, "bw>=200G"))
	require.NoError(t, err)
	assert.Equal(t, "b-y c-z", names(chosen))
}

func TestStripeTakesPathsThatAddSomething(t *testing.T) {
	paths := []provider.Path{
		over("a", "x", "1", "1"), over("b", "y", "1", "1"), over("c", "z", "2", "1"), over("a", "w", "3", "3"), over("d", "v", "4", "4"),
	}
	for _, i := range []int{0, 3} {
		cabling.AddHostLink(&paths[i], part(qos.Local, qos.Device, "card"), 126*g)
	}
	chosen, err := pathsel.Select(paths, parse(t, "stripe=on"))
	require.NoError(t, err)
	assert.Equal(t, "a-x d-v a-w", names(chosen))
}

func TestNearIsPreferredAndNeverRequired(t *testing.T) {
	paths := []provider.Path{over("a", "x", "1", "1"), over("b", "y", "2", "2"), over("c", "z", "3", "3"), over("d", "w", "4", "4")}
	paths[1].NUMANode, paths[2].NUMANode, paths[3].NUMANode = qos.NewNUMANode(1), qos.NewNUMANode(0), qos.NewNUMANode(0)
	for _, c := range []struct {
		node      int
		bandwidth qos.Rate
		want      string
	}{{-1, 0, "a-x"}, {0, 0, "c-z"}, {1, 0, "b-y"}, {2, 0, "a-x"}, {0, 200 * g, "c-z d-w"}, {1, 200 * g, "b-y a-x"}} {
		need := qos.Requirements{MinBandwidth: c.bandwidth, Prefer: qos.Preferences{Near: qos.NewNUMANode(c.node)}}
		chosen, err := pathsel.Select(paths, need)
		require.NoError(t, err)
		assert.Equal(t, c.want, names(chosen), "%+v", c)
	}
}

// twoSwitches returns a fabric in which each host has one device, with its ports on a
// switch of its own, and so many cables join the switches.
func twoSwitches(kind simfabric.Kind, ports int, port qos.Rate, cables int, cable qos.Rate) func() *simfabric.Fabric {
	return func() *simfabric.Fabric {
		f := simfabric.New(simfabric.Config{Kind: kind, LMC: 1, Rate: port, Faults: simfabric.Faults{Delay: hop, Queue: time.Second}})
		for _, host := range []string{"a", "b"} {
			d := f.Host(host).AddDevice()
			for range ports {
				d.AddPort(f.Switch("s" + host))
			}
		}
		for range cables {
			f.Connect(f.Switch("sa"), f.Switch("sb")).SetRate(cable)
		}
		return f
	}
}

var bothKinds = []simfabric.Kind{simfabric.Ethernet, simfabric.InfiniBand}

func TestOneCableIsNotCountedTwice(t *testing.T) {
	for _, kind := range bothKinds {
		inWorld(t, twoSwitches(kind, 2, 100*g, 1, 100*g), conn.ListenConfig{}, func(t *testing.T, w *world) {
			d := w.dialer(pathsel.Require(parse(t, "bw>=200G")))
			_, err := d.Dial("rdma", w.address)
			require.ErrorContains(t, err, `at most 100Gbps, limited by cable "sa:3 - sb:3" at 100Gbps (reported)`)
			var noPath *pathsel.NoPathError
			require.ErrorAs(t, err, &noPath)
			assert.Len(t, noPath.Bottlenecks, 1)

			paths := w.list()
			_, err = pathsel.Select(paths, parse(t, "survive=cable"))
			require.ErrorContains(t, err, `every acceptable path depends on cable "sa:3 - sb:3"`)
			assert.Len(t, w.choose(parse(t, "stripe=on")), 1)
		})
	}
}

func TestParallelCablesAndOneAdapter(t *testing.T) {
	for _, kind := range bothKinds {
		inWorld(t, twoSwitches(kind, 2, 100*g, 2, 100*g), conn.ListenConfig{}, func(t *testing.T, w *world) {
			assert.Len(t, w.choose(parse(t, "survive=cable")), 2)
			assert.Len(t, w.choose(parse(t, "bw>=200G")), 2)

			// As before cables were traced, a label at one end is needed on both paths.
			w.Labels = []qos.Label{{Kind: qos.Cable, Name: "duct", Interface: "sim0p1"}}
			_, err := pathsel.Select(w.list(), parse(t, "survive=cable"))
			require.ErrorContains(t, err, `cable "duct"`)
			w.Labels = append(w.Labels, qos.Label{Kind: qos.Cable, Name: "tray", Interface: "sim0p2"})
			assert.Len(t, w.choose(parse(t, "survive=cable")), 2)

			w.a.Port(0).Device().SetNUMANode(qos.NewNUMANode(1))
			w.b.Port(0).Device().SetPCIeRate(126 * g)
			paths := w.list()
			_, err = pathsel.Select(paths, parse(t, "bw>=200G"))
			require.ErrorContains(t, err, `limited by remote device "b/sim0" at 126Gbps`)
			devices, err := w.Providers[0].Devices()
			require.NoError(t, err)
			assert.Equal(t, []int{1, 1}, []int{paths[0].NUMANode.Number(), devices[0].NUMANode.Number()})
		})
	}
}

func TestOppositeWaysThroughACableAreNotShared(t *testing.T) {
	crossed := func() *simfabric.Fabric {
		f := simfabric.New(simfabric.Config{})
		left, right := f.Switch("left"), f.Switch("right")
		f.Connect(left, right)
		for host, switches := range map[string][]*simfabric.Switch{"a": {left, right}, "b": {right, left}} {
			for _, s := range switches {
				f.Host(host).AddDevice().AddPort(s)
			}
		}
		return f
	}
	inWorld(t, crossed, conn.ListenConfig{}, func(t *testing.T, w *world) {
		across := slices.DeleteFunc(w.list(), func(p provider.Path) bool { return len(p.Limits) == 4 })
		require.Len(t, across, 2)
		assert.Equal(t, 200*g, capacity(t, across, "").Bandwidth.Value)
		assert.Zero(t, capacity(t, across, qos.Cable).Bandwidth.Value, "it is one cable")
	})
}

// throughput returns the rate of a stream from host a to host b, once it is under way.
// If need has Survive, the last cable is cut first.
func (w *world) throughput(need qos.Requirements) qos.Rate {
	const port, warmUp, size = 7472, 2 << 20, 6 << 20
	lc := conn.ListenConfig{Providers: w.b.Providers()}
	l, err := lc.Listen(w.t.Context(), "rdma", fmt.Sprint(":", port))
	require.NoError(w.t, err)
	defer l.Close()
	d := w.dialer(pathsel.Require(need))
	c, err := d.Dial("rdma", fmt.Sprint(w.b.Port(0).Addr(), ":", port))
	require.NoError(w.t, err)
	if need.Survive != "" {
		cables := w.Links()
		cables[len(cables)-1].Cut()
	}
	go func() {
		defer c.Close()
		for block := make([]byte, 1<<20); ; {
			if _, err := c.Write(block); err != nil {
				return
			}
		}
	}()
	peer, err := l.Accept()
	require.NoError(w.t, err)
	defer time.Sleep(time.Minute) // for both ends to finish
	defer peer.Close()
	_, err = io.CopyN(io.Discard, peer, warmUp)
	require.NoError(w.t, err)
	start := time.Now()
	_, err = io.CopyN(io.Discard, peer, size)
	require.NoError(w.t, err)
	return qos.Rate(8 * size / time.Since(start).Seconds())
}

func TestAGrantedSetDeliversItsBandwidth(t *testing.T) {
	const m = qos.Mbps // slow links, so that few bytes outlast the start
	for name, c := range map[string]struct {
		build func() *simfabric.Fabric
		pcie  qos.Rate
		need  string
	}{
		"one fast port":      {twoSwitches(simfabric.InfiniBand, 1, 400*m, 2, 100*m), 0, "bw>=200Mbps"},
		"four cables":        {twoSwitches(simfabric.Ethernet, 2, 250*m, 4, 100*m), 0, "bw>=400Mbps"},
		"a shared cable":     {twoSwitches(simfabric.Ethernet, 2, 100*m, 1, 150*m), 0, "bw>=150Mbps"},
		"a shared PCIe link": {twoSwitches(simfabric.InfiniBand, 2, 100*m, 2, 100*m), 160 * m, "bw>=160Mbps"},
		"after a cut":        {twoSwitches(simfabric.Ethernet, 2, 400*m, 3, 100*m), 0, "bw>=200Mbps survive=cable"},
	} {
		inWorld(t, c.build, conn.ListenConfig{}, func(t *testing.T, w *world) {
			if c.pcie > 0 {
				w.b.Port(0).Device().SetPCIeRate(c.pcie)
			}
			need := parse(t, c.need)
			got := w.throughput(need)
			assert.InEpsilon(t, float64(need.MinBandwidth), float64(got), 0.1, name) // headers take 2%
		})
	}
}

func TestCapacityOfReadsKindsAsSelectDoes(t *testing.T) {
	paths := []provider.Path{over("a1", "b1", "x", "x"), over("a2", "b2", "y", "y")}
	for survive, want := range map[qos.Domains]string{
		"": "200Gbps (reported)", "port": "100Gbps (reported)", "ports": "100Gbps (reported)", "prot": "unknown", "rack": "unknown",
	} {
		c, err := pathsel.CapacityOf(paths, survive)
		require.NoError(t, err)
		assert.Equal(t, want, c.Bandwidth.String(), survive)
	}
}
