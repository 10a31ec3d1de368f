package pathsel_test

import (
	"fmt"
	"math/bits"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
	"github.com/rdmaconn/rdmaconn/internal/topology/cabling"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

const g = qos.Gbps

// A tree is a two-level fat tree between two hosts, routed by destination LID.
type tree struct {
	// Each host has so many ports, spread over so many leaves of its own.
	ports, leaves, spines, lids int
	port, uplink                qos.Rate
	// pcie, if not zero, is shared by each two ports.
	pcie qos.Rate
	// seed, if not zero, picks the spine for each LID at random, and slows some uplinks.
	seed uint64
}

func (tr tree) paths() []provider.Path {
	random := func(of ...int) int {
		var stream uint64
		for _, n := range of {
			stream = stream<<8 | uint64(n)
		}
		return rand.New(rand.NewPCG(tr.seed, stream)).IntN(1 << 20)
	}
	uplink := func(leaf, spine int) qos.Rate {
		if tr.seed == 0 {
			return tr.uplink
		}
		return tr.uplink / []qos.Rate{1, 1, 1, 2, 4}[random(leaf, spine)%5]
	}
	route := func(host, from, to, lid int) []provider.Hop {
		near, far := host*tr.leaves+from%tr.leaves, (1-host)*tr.leaves+to%tr.leaves
		spine := (to + lid) % tr.spines
		if tr.seed != 0 {
			spine = random(1, near, to, lid) % tr.spines
		}
		return []provider.Hop{
			{Name: fmt.Sprint("leaf", near), In: 100 + from, Out: spine, Rate: uplink(near, spine)},
			{Name: fmt.Sprint("spine", spine), In: near, Out: far, Rate: uplink(far, spine)},
			{Name: fmt.Sprint("leaf", far), In: spine, Out: 100 + to, Rate: tr.port},
		}
	}
	var paths []provider.Path
	for i := range tr.ports * tr.ports * tr.lids * tr.lids {
		pair, lids := i/(tr.lids*tr.lids), i%(tr.lids*tr.lids)
		from, to := pair/tr.ports, pair%tr.ports
		p := traced(fmt.Sprint("a", from), fmt.Sprint("b", to), tr.port,
			route(0, from, to, lids/tr.lids), route(1, to, from, lids%tr.lids))
		cabling.AddHostLink(&p, part(qos.Local, qos.Device, fmt.Sprint(from/2)), tr.pcie)
		cabling.AddHostLink(&p, part(qos.Remote, qos.Device, fmt.Sprint(to/2)), tr.pcie)
		paths = append(paths, p)
	}
	return paths
}

// traced returns a path between two ports of one speed, whose routes are known.
func traced(from, to string, port qos.Rate, forward, back []provider.Hop) provider.Path {
	p := rail(from, to, us, port)
	cabling.RoundTrip{
		Local: cabling.End{Port: p.Components[0], Rate: port}, Remote: cabling.End{Port: p.Components[1], Rate: port},
		Forward: forward, Return: back, SwitchName: func(h provider.Hop) string { return h.Name },
	}.AddTo(&p)
	for _, hop := range slices.Concat(forward, back) {
		p.Components = append(p.Components, part(qos.Fabric, qos.Switch, hop.Name))
		p.Bandwidth.Value = min(p.Bandwidth.Value, hop.Rate)
	}
	return p
}

func capacity(tb testing.TB, paths []provider.Path, survive qos.Domains) pathsel.Capacity {
	c, err := pathsel.CapacityOf(paths, survive)
	if err != nil {
		tb.Fatal(err)
	}
	return c
}

// largeTrees have 4,096 paths each. paths is the size of the smallest set, and refusal is
// a part of the error if there is none.
var largeTrees = []struct {
	name    string
	tree    tree
	need    string
	paths   int
	refusal string
}{
	{"every port", tree{8, 8, 8, 8, 100 * g, 100 * g, 0, 0}, "bw>=800G", 8, ""},
	{"every uplink", tree{8, 1, 8, 8, 400 * g, 100 * g, 0, 0}, "bw>=800G", 8, ""},
	{"every spine", tree{8, 8, 8, 8, 100 * g, 100 * g, 0, 0}, "bw>=700G survive=switch,cable", 8, ""},
	{"two on each spine", tree{8, 8, 4, 8, 100 * g, 100 * g, 0, 0}, "bw>=600G survive=switch", 8, ""},
	{"too few spines", tree{8, 8, 4, 8, 100 * g, 100 * g, 0, 0}, "bw>=700G survive=switch", 0, "no 8 or fewer paths"},
	{"too few uplinks", tree{8, 2, 2, 8, 100 * g, 100 * g, 0, 0}, "bw>=401G", 0, "at most 400Gbps, limited by cable"},
	{"too few leaves", tree{8, 2, 8, 8, 100 * g, 100 * g, 0, 0}, "bw>=500G survive=switch", 0, `of switch "leaf`},
	{"too few paths", tree{8, 4, 8, 8, 400 * g, 100 * g, 0, 0}, "bw>=801G", 0, "add up to 800Gbps"},
	{"PCIe", tree{8, 8, 8, 8, 100 * g, 100 * g, 126 * g, 0}, "bw>=504G", 8, ""},
	{"PCIe too slow", tree{8, 8, 8, 8, 100 * g, 100 * g, 126 * g, 0}, "bw>=505G", 0, `device "0" at 126Gbps`},
	{"uneven", tree{8, 4, 8, 8, 100 * g, 100 * g, 0, 1}, "bw>=500G survive=cable", 6, ""},
}

func TestSelectInLargeTrees(t *testing.T) {
	for _, c := range largeTrees[:max(testsize.Count(len(largeTrees)), 2)] {
		need := parse(t, c.need)
		c.tree.lids = 4 // a quarter of the paths, which is quicker
		chosen, err := pathsel.Select(c.tree.paths(), need)
		if c.refusal != "" {
			assert.ErrorContains(t, err, c.refusal, c.name)
		} else if assert.NoError(t, err, c.name) {
			assert.Len(t, chosen, c.paths, c.name)
			assert.GreaterOrEqual(t, capacity(t, chosen, need.Survive).Bandwidth.Value, need.MinBandwidth, c.name)
		}
	}
}

func TestSearchThatGivesUpDoesNotSayThatThereIsNoSet(t *testing.T) {
	paths, need := tree{4, 2, 4, 4, 400 * g, 200 * g, 0, 271}.paths(), parse(t, "bw>=851G survive=cable")
	err := pathsel.SelectWithin(1<<20, paths, need)
	require.ErrorContains(t, err, "the search gave up")
	assert.NotContains(t, err.Error(), "no path meets")
}

func BenchmarkSelectSet(b *testing.B) {
	for _, c := range largeTrees {
		b.Run(c.name, func(b *testing.B) {
			paths, need := c.tree.paths(), parse(b, c.need)
			for b.Loop() {
				if chosen, err := pathsel.Select(paths, need); len(chosen) != c.paths {
					b.Fatal(len(chosen), err)
				}
			}
		})
	}
}

// TestSelectAgainstEverySet checks that no bound drops a set that would do.
func TestSelectAgainstEverySet(t *testing.T) {
	sizes := make(map[int]int)
	for seed := range uint64(60) {
		r := rand.New(rand.NewPCG(seed, 3))
		tr := tree{
			ports: 2 + r.IntN(3), leaves: 1 + r.IntN(3), spines: 1 + r.IntN(4), lids: 2,
			port: 100 * g, uplink: qos.Rate(1+r.IntN(4)) * 50 * g, pcie: qos.Rate(r.IntN(2)) * 126 * g, seed: seed + 1,
		}
		paths := tr.paths()
		r.Shuffle(len(paths), func(i, j int) { paths[i], paths[j] = paths[j], paths[i] })
		paths = paths[:7]
		for i := range paths {
			if r.IntN(8) == 0 {
				paths[i].Bandwidth = qos.Figure[qos.Rate]{Value: qos.Rate(10+r.IntN(100)) * g, Source: qos.Source(1 + r.IntN(3))}
			}
		}
		survive := []qos.Domains{"", "", qos.Port, qos.Cable, qos.Switch}[r.IntN(5)]
		best := make([]qos.Rate, len(paths)+1) // by size
		for mask := uint(1); mask < 1<<len(paths); mask++ {
			var set []provider.Path
			for rest := mask; rest != 0; rest &= rest - 1 {
				set = append(set, paths[bits.TrailingZeros(rest)])
			}
			best[len(set)] = max(best[len(set)], capacity(t, set, survive).Bandwidth.Value)
		}
		for _, rate := range slices.Compact(slices.Clone(best)) {
			for _, want := range []qos.Rate{max(rate, 1), rate + 1} {
				chosen, err := pathsel.Select(paths, qos.Requirements{MinBandwidth: want, Survive: survive})
				size := max(0, slices.IndexFunc(best, func(r qos.Rate) bool { return r >= want }))
				require.Len(t, chosen, size, "seed %d, %v: %v", seed, want, err)
				if size > 0 {
					require.GreaterOrEqual(t, capacity(t, chosen, survive).Bandwidth.Value, want, "seed %d", seed)
				}
				sizes[min(size, 4)]++
			}
		}
	}
	require.Len(t, sizes, 5, "the cases must cover each size: %v", sizes)
}
