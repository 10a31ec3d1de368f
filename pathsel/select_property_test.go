package pathsel_test

import (
	"cmp"
	"fmt"
	"math/bits"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A model restates the documented rules of Select, and searches by brute force.
type model struct {
	paths []provider.Path
	need  qos.Requirements
}

func (m model) meets(p provider.Path, bandwidthToo bool) bool {
	n := m.need
	return (!p.Reachable.Known() || p.Reachable.Value) &&
		(n.MaxLatency == 0 || (p.Latency.Known() && p.Latency.Value <= n.MaxLatency)) &&
		(n.MinMTU == 0 || (p.MTU.Known() && p.MTU.Value >= n.MinMTU)) &&
		(n.MinBandwidth == 0 || !bandwidthToo || (p.Bandwidth.Known() && p.Bandwidth.Value >= n.MinBandwidth))
}

func (m model) compare(a, b provider.Path) int {
	knownFirst := func(a, b bool, values int) int {
		if a && b {
			return values
		}
		return cmp.Compare(fmt.Sprint(b), fmt.Sprint(a))
	}
	reached := knownFirst(a.Reachable.Value, b.Reachable.Value, 0)
	latency := knownFirst(a.Latency.Known(), b.Latency.Known(), cmp.Compare(a.Latency.Value, b.Latency.Value))
	bandwidth := knownFirst(a.Bandwidth.Known(), b.Bandwidth.Known(), cmp.Compare(b.Bandwidth.Value, a.Bandwidth.Value))
	if m.need.MaxLatency > 0 {
		return cmp.Or(reached, latency, bandwidth)
	}
	return cmp.Or(reached, bandwidth, latency)
}

// overlap counts the components of kinds that two paths share. An unknown one counts as shared.
func overlap(a, b *provider.Path, kinds []qos.Domains) (count int) {
	on := func(p *provider.Path, kind qos.Domains, side qos.Side) (names []string) {
		for _, c := range p.Components {
			if c.Kind == kind && c.Side == side && !slices.Contains(names, c.Name) {
				names = append(names, c.Name)
			}
		}
		return names
	}
	for _, kind := range kinds {
		where := []qos.Side{qos.Local, qos.Remote}
		if kind == qos.Switch {
			where = []qos.Side{qos.Fabric}
		}
		for _, side := range where {
			ofA, ofB := on(a, kind, side), on(b, kind, side)
			if len(ofA) == 0 || len(ofB) == 0 {
				count++
			}
			for _, name := range ofA {
				if slices.Contains(ofB, name) {
					count++
				}
			}
		}
	}
	return count
}

func disjoint(a, b *provider.Path, kinds []qos.Domains) bool {
	return (a.Listener == 0 || b.Listener == 0 || a.Listener == b.Listener) && overlap(a, b, kinds) == 0
}

// best returns the one right answer of one or two paths, if there is one.
func (m model) best() []provider.Path {
	fit := slices.DeleteFunc(slices.Clone(m.paths), func(p provider.Path) bool { return !m.meets(p, true) })
	slices.SortStableFunc(fit, m.compare)
	hard, soft := m.need.Survive.Kinds(), m.need.Prefer.Survive.Kinds()
	var pair []provider.Path
	least := 0
	for i := range fit {
		for j := i + 1; j < len(fit) && len(hard)+len(soft) > 0; j++ {
			if !disjoint(&fit[i], &fit[j], hard) {
				continue
			}
			if count := overlap(&fit[i], &fit[j], soft); pair == nil || count < least {
				pair, least = []provider.Path{fit[i], fit[j]}, count
			}
		}
	}
	if pair == nil && len(hard) == 0 && len(fit) > 0 {
		return fit[:1]
	}
	return pair
}

func (m model) addsUp(set []provider.Path) bool {
	var sum, widest qos.Rate
	kinds := m.need.Survive.And(qos.Port).Kinds()
	for i, p := range set {
		if !m.meets(p, false) || !p.Bandwidth.Known() {
			return false
		}
		for j := range i {
			if !disjoint(&set[i], &set[j], kinds) {
				return false
			}
		}
		sum, widest = sum+p.Bandwidth.Value, max(widest, p.Bandwidth.Value)
	}
	if m.need.Survive != "" {
		sum -= widest
	}
	return sum >= m.need.MinBandwidth
}

// fewest returns the size of the smallest set that adds up, or zero.
func (m model) fewest() (size int) {
	for mask := uint(1); mask < 1<<len(m.paths) && m.need.MinBandwidth > 0; mask++ {
		if n := bits.OnesCount(mask); n < 2 || (size > 0 && n >= size) {
			continue
		}
		var set []provider.Path
		for i, p := range m.paths {
			if mask>>i&1 != 0 {
				set = append(set, p)
			}
		}
		if m.addsUp(set) {
			size = len(set)
		}
	}
	return size
}

func randomModel(r *rand.Rand, n int) model {
	sometimes := func() bool { return r.IntN(12) == 0 }
	source := func() qos.Source {
		if sometimes() {
			return qos.Unknown
		}
		return qos.Measured
	}
	kinds := func() qos.Domains {
		return []qos.Domains{"", "", qos.Port, qos.Switch, "port,device", "device,switch"}[r.IntN(6)]
	}
	m := model{need: qos.Requirements{Survive: kinds(), Prefer: qos.Preferences{Survive: kinds()}}}
	m.need.MaxLatency = time.Duration(r.IntN(2) * r.IntN(12))
	m.need.MinMTU = r.IntN(2) * r.IntN(3)
	if n <= 8 {
		m.need.MinBandwidth = qos.Rate(r.IntN(3) * r.IntN(7))
	}
	variety, hops := 1+r.IntN(2*n+1), 1+r.IntN(6)
	for i := range n {
		p := provider.Path{
			Device:    fmt.Sprint(i),
			Latency:   qos.Figure[time.Duration]{Value: time.Duration(1 + r.IntN(8)), Source: source()},
			Bandwidth: qos.Figure[qos.Rate]{Value: qos.Rate(1 + r.IntN(6)), Source: source()},
			MTU:       qos.Figure[int]{Value: 1 + r.IntN(4), Source: source()},
			Listener:  []uint64{0, 1, 1, 1, 1, 1, 1, 2}[r.IntN(8)],
		}
		p.Reachable.Source = source()
		if p.Reachable.Known() {
			p.Reachable.Value = !sometimes()
		}
		add := func(side qos.Side, kind qos.Domains, count int) {
			for range count * min(1, r.IntN(20)) {
				p.Components = append(p.Components, part(side, kind, fmt.Sprint(r.IntN(variety))))
			}
		}
		for _, side := range []qos.Side{qos.Local, qos.Remote} {
			add(side, qos.Port, 1)
			add(side, qos.Device, 1)
		}
		add(qos.Fabric, qos.Switch, hops)
		if n > 8 && !sometimes() { // makes disjoint pairs rare among many
			p.Components = append(p.Components, part(qos.Fabric, qos.Switch, "hub"))
		}
		m.paths = append(m.paths, p)
	}
	return m
}

func TestSelectAgainstBruteForce(t *testing.T) {
	outcomes := make(map[string]int)
	for seed := range uint64(testsize.Count(4000)) {
		r := rand.New(rand.NewPCG(seed, 7))
		n := r.IntN(9)
		if seed%100 == 0 { // enough for several words of a bitset, and for rare components
			n = 60 + r.IntN(340)
		}
		m := randomModel(r, n)
		got, err := pathsel.Select(m.paths, m.need)
		if want := m.best(); want != nil {
			require.NoError(t, err, "seed %d", seed)
			require.Equal(t, names(want), names(got), "seed %d: %v", seed, m.need)
			outcomes[fmt.Sprint("best ", len(want))]++
			continue
		}
		if size := m.fewest(); size > 0 {
			require.Len(t, got, size, "seed %d: %v", seed, err)
			require.True(t, m.addsUp(got), "seed %d", seed)
			outcomes[fmt.Sprint("sum ", min(size, 3))]++
			continue
		}
		var noPath *pathsel.NoPathError
		require.ErrorAs(t, err, &noPath, "seed %d chose %s", seed, names(got))
		require.Len(t, noPath.Verdicts, n)
		for i, v := range noPath.Verdicts {
			require.Equal(t, m.paths[i].Device, v.Path.Device)
			require.NotEmpty(t, v.Misses, "seed %d: every path has a reason", seed)
		}
		outcomes["refused"]++
	}
	for _, outcome := range []string{"best 1", "best 2", "sum 2", "sum 3", "refused"} {
		require.Greater(t, outcomes[outcome], testsize.Count(20), "the cases must cover %q: %v", outcome, outcomes)
	}
}
