package pathsel

import (
	"cmp"
	"encoding/binary"
	"slices"

	"github.com/rdmaconn/rdmaconn/qos"
)

// A shortfall says why no set of paths has MinBandwidth.
type shortfall struct {
	Capacity
	// ofAll means that Capacity is that of all the paths together. Otherwise it is that of
	// the best set that was found.
	ofAll bool
	// gaveUp means that the search stopped at its limit, so a set may exist.
	gaveUp bool
}

// stripeRules say which candidates may carry a share of the traffic, and with which others.
type stripeRules struct {
	// exclusive holds the ports, and the components of the kinds to survive.
	exclusive *domains
	// hasLimits says, by order, whether it is known how much of its links a path needs.
	hasLimits []bool
}

// stripeable returns the candidates that can carry a share of the traffic, by rank.
func (s *selection) stripeable() ([]*candidate, stripeRules) {
	r := stripeRules{newDomains(s.need.Survive.And(qos.Port), s.paths), make([]bool, len(s.paths))}
	for i := range s.paths {
		r.hasLimits[i] = len(s.paths[i].Limits) > 0 && carries(&s.paths[i])
	}
	hasUnknown := func(c *candidate) bool { return r.exclusive.unknown(c) != 0 }
	return slices.DeleteFunc(s.acceptable(minBandwidth), hasUnknown), r
}

// compatible reports whether a and b may be in one set. A path without limits shares no
// port, and nothing of the kinds to survive.
func (r stripeRules) compatible(a, b *candidate) bool {
	if !maybeSameListener(a.path, b.path) {
		return false
	}
	if r.hasLimits[a.order] && r.hasLimits[b.order] {
		return true
	}
	ofB := r.exclusive.componentsOf(b)
	return !slices.ContainsFunc(r.exclusive.componentsOf(a), func(id int32) bool { return slices.Contains(ofB, id) })
}

func carrying(cs []*candidate) []*candidate {
	return slices.DeleteFunc(slices.Clone(cs), func(c *candidate) bool { return !carries(c.path) })
}

// leastShare is the part of its own bandwidth that a further path must add. Less than that
// may be only the difference between two measurements of one link.
const leastShare = 0.1

// addStripes adds to set, in order of rank, the paths that add all their bandwidth, and
// then those that add some. A path of unknown bandwidth needs ports of its own.
func (s *selection) addStripes(set []*candidate) []*candidate {
	others, rules := s.stripeable()
	if slices.ContainsFunc(set, func(c *candidate) bool { return rules.exclusive.unknown(c) != 0 }) {
		return set
	}
	m := newFlowModel(carrying(others), newDomains("", s.paths))
	index := make(map[*candidate]int, len(m.cs))
	var members []int // those of set that carry something
	for i, c := range m.cs {
		index[c] = i
		if slices.Contains(set, c) {
			members = append(members, i)
		}
	}
	set = slices.Clone(set)
	for _, share := range []float64{1, leastShare} {
		adds := m.addsShare(members, share)
		for _, c := range others {
			conflicts := func(in *candidate) bool { return in == c || !rules.compatible(in, c) }
			if len(set) == maxChosen || slices.ContainsFunc(set, conflicts) {
				continue
			}
			if i, known := index[c]; known {
				if !adds(i) {
					continue
				}
				members = append(members, i)
				adds = m.addsShare(members, share)
			}
			set = append(set, c)
		}
	}
	return set
}

// addsShare returns a function that reports whether a candidate adds at least a share of
// its bandwidth to that of set.
func (m *flowModel) addsShare(set []int, share float64) func(i int) bool {
	flows := m.flows(set)
	prices := [][]float64{flows[0].prices(), flows[1].prices()}
	return func(i int) bool {
		want := float64(worst(flows).rate) + share*float64(bandwidthOf(m.cs[i].path).Value)
		for d, f := range flows {
			if float64(f.rate)+m.gain(i, f.scenario, prices[d])+1 < want {
				return false
			}
		}
		return float64(worst(m.flows(append(slices.Clip(set), i))).rate) >= want
	}
}

// stepsToExplain is spent for each candidate on finding a good set for a refusal to describe.
const stepsToExplain = 1 << 15

// combineBandwidth returns the fewest paths that have MinBandwidth together, by rank. If
// it finds none, it sets s.shortfall.
func (s *selection) combineBandwidth() []*candidate {
	cs, rules := s.stripeable()
	cs = carrying(cs)
	if len(cs) == 0 {
		return nil
	}
	slices.SortStableFunc(cs, func(a, b *candidate) int {
		return cmp.Compare(bandwidthOf(b.path).Value, bandwidthOf(a.path).Value)
	})
	search := setSearch{flowModel: newFlowModel(cs, s.disjoint), compatible: rules.compatible}
	search.target, search.budget = s.need.MinBandwidth, s.budget
	all := search.distinct(rules, s.need.Prefer.Near)
	// The ceiling's own rate has the rounding errors of a long calculation, so a refusal
	// rests on its prices.
	ceiling := search.ceiling(all)
	if ceiling.rate < search.target && len(search.keepPromising(nil, slices.Clone(all), maxChosen, ceiling)) == 0 {
		s.shortfall = &shortfall{Capacity: search.describe(ceiling), ofAll: true}
		return nil
	}

	var found []int
	near := slices.DeleteFunc(slices.Clone(all), func(i int) bool { return !isNear(cs[i].path, s.need.Prefer.Near) })
	if len(near) > 0 && len(near) < len(all) {
		found = search.find(near)
	}
	if found == nil {
		found = search.find(all)
	}
	if found == nil {
		set, best := search.exchange(all, min(len(all), 128)*stepsToExplain)
		if best.rate < search.target {
			s.shortfall = &shortfall{Capacity: search.describe(best), gaveUp: search.gaveUp}
			return nil
		}
		found = search.withoutSpares(set)
	}
	return slices.DeleteFunc(slices.Clone(s.ranked), func(c *candidate) bool {
		return !slices.ContainsFunc(found, func(i int) bool { return cs[i] == c })
	})
}

// distinct returns the candidates, without those that can add nothing to an earlier one
// because they have the same routes and failure domains, as paths to different LIDs often do.
func (m *flowModel) distinct(rules stripeRules, near qos.NUMANode) []int {
	type likeness struct {
		forward, back   int32
		listener        uint64
		hasLimits, near bool
		components      string
	}
	count := make(map[likeness]int)
	var kept []int
	var components []byte
	for i, c := range m.cs {
		components = components[:0]
		for _, id := range rules.exclusive.componentsOf(c) {
			components = binary.AppendVarint(components, int64(id))
		}
		forward, back := m.networks[0], m.networks[1]
		key := likeness{
			forward.routeOf[i], back.routeOf[i], c.path.Listener,
			rules.hasLimits[c.order], isNear(c.path, near), string(components),
		}
		useful := 1
		if key.hasLimits && (forward.route(i).own.Known() || back.route(i).own.Known()) {
			useful = maxChosen // one path does not fill the route's links
		}
		if count[key] < useful {
			count[key]++
			kept = append(kept, i)
		}
	}
	return kept
}
