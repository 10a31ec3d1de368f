package pathsel

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

const (
	// maxPaths bounds the paths to choose among. It is four times what one pair
	// of InfiniBand ports can have.
	maxPaths = 1 << 16
	// maxChosen is the most paths in one choice.
	maxChosen = 8
)

// Rank returns the paths that each meet need's limits, the best first. Those known to
// be reachable come first. Ties are decided by need.Prefer.Near, then by Prefer.Best,
// then by the other figures, then by the order given. Rank ignores Survive.
func Rank(paths []provider.Path, need qos.Requirements) []provider.Path {
	var fit []provider.Path
	for _, c := range rank(paths, need) {
		if c.missed == 0 {
			fit = append(fit, *c.path)
		}
	}
	return fit
}

// Select returns the paths that a connection should use, the best first:
//
//   - the best path that meets need's limits; or
//   - with Survive, the best pair that is known to share nothing of those kinds; or
//   - with Prefer.Survive, the pair that shares the least of those kinds; or
//   - if none of those has MinBandwidth, the fewest paths that have it together, by
//     [CapacityOf]. Paths that have no Limits must share no port, and nothing of the
//     kinds in Survive.
//
// Prefer.Stripe adds further paths that add bandwidth, up to 8 in all.
//
// Each path's Need is set to need, so that [Use] applies its class, service rate and
// redundancy. If nothing fits, the error is a [*NoPathError].
func Select(paths []provider.Path, need qos.Requirements) ([]provider.Path, error) {
	if err := need.Validate(); err != nil {
		return nil, err
	}
	if len(paths) > maxPaths {
		return nil, fmt.Errorf("pathsel: %d paths are over the limit of %d", len(paths), maxPaths)
	}
	need = withExistingKinds(need, paths)
	s := newSelection(paths, need)
	set := s.choose()
	if set == nil {
		return nil, s.noPathError()
	}
	if need.Prefer.Stripe {
		set = s.addStripes(set)
	}
	chosen := make([]provider.Path, len(set))
	for i, c := range set {
		chosen[i] = *c.path
		chosen[i].Need = need
	}
	noteMistakes(chosen, dial.UnknownKinds(need.Prefer.Survive, paths))
	return chosen, nil
}

// A limit is a requirement that one path can miss.
type limit uint8

const (
	reachability limit = 1 << iota
	maxLatency
	minBandwidth
	minMTU
	class
	// survive is missed by a path whose failure domains are unknown.
	survive
)

// A candidate is a path with its score and the limits that it misses.
type candidate struct {
	path *provider.Path
	// order is the path's index among those given.
	order  int
	missed limit
	// score is compared element by element. Lower is better.
	score [5]int64
}

func unreachable(p *provider.Path) bool { return p.Reachable.Known() && !p.Reachable.Value }

func missedBy(p *provider.Path, need *qos.Requirements) (missed limit) {
	miss := func(l limit, is bool) {
		if is {
			missed |= l
		}
	}
	miss(reachability, unreachable(p))
	miss(maxLatency, need.MaxLatency > 0 && (!p.Latency.Known() || p.Latency.Value > need.MaxLatency))
	miss(minBandwidth, need.MinBandwidth > 0 && (!p.Bandwidth.Known() || bandwidthOf(p).Value < need.MinBandwidth))
	miss(minMTU, need.MinMTU > 0 && (!p.MTU.Known() || p.MTU.Value < need.MinMTU))
	// An InfiniBand path's service level was fixed by the class that it was listed for.
	miss(class, need.Class != qos.DefaultClass && p.InfiniBand != nil && p.InfiniBand.QoSClass != need.Class.QoSClass())
	return missed
}

// goal returns the figure that ranks paths.
func goal(need qos.Requirements) qos.Goal {
	switch {
	case need.Prefer.Best != qos.Automatic:
		return need.Prefer.Best
	case need.MaxLatency > 0 || need.Class == qos.LowLatency:
		return qos.Latency
	}
	return qos.Bandwidth
}

func isNear(p *provider.Path, node qos.NUMANode) bool { return node.Known() && p.NUMANode == node }

func scoreOf(p *provider.Path, best qos.Goal, node qos.NUMANode) [5]int64 {
	orWorst := func(known bool, value int64) int64 {
		if known {
			return value
		}
		return math.MaxInt64
	}
	reached := orWorst(p.Reachable.Known() && p.Reachable.Value, 0)
	near := orWorst(isNear(p, node), 0)
	latency := orWorst(p.Latency.Known(), int64(p.Latency.Value))
	bandwidth := orWorst(p.Bandwidth.Known(), -int64(bandwidthOf(p).Value))
	mtu := orWorst(p.MTU.Known(), -int64(p.MTU.Value))
	// MTU never breaks a tie, because a software back end's MTU says little about its speed.
	switch best {
	case qos.Latency:
		return [5]int64{reached, near, latency, bandwidth}
	case qos.MTU:
		return [5]int64{reached, near, mtu, bandwidth, latency}
	}
	return [5]int64{reached, near, bandwidth, latency}
}

// rank returns a candidate for every path, acceptable or not, the best first.
func rank(paths []provider.Path, need qos.Requirements) []*candidate {
	all := make([]candidate, len(paths))
	ranked := make([]*candidate, len(paths))
	best := goal(need)
	for i := range paths {
		p := &paths[i]
		all[i] = candidate{path: p, order: i, missed: missedBy(p, &need), score: scoreOf(p, best, need.Prefer.Near)}
		ranked[i] = &all[i]
	}
	slices.SortFunc(ranked, func(a, b *candidate) int {
		for i := range a.score {
			if a.score[i] != b.score[i] {
				return cmp.Compare(a.score[i], b.score[i])
			}
		}
		return a.order - b.order
	})
	return ranked
}

// A selection is one run of Select.
type selection struct {
	paths  []provider.Path
	need   qos.Requirements
	ranked []*candidate
	// disjoint holds the kinds of failure domain that the chosen paths must survive.
	disjoint *domains
	// budget is maxSteps, except in tests.
	budget int
	// shortfall says why combineBandwidth found no set, if it looked for one.
	shortfall *shortfall
}

func newSelection(paths []provider.Path, need qos.Requirements) *selection {
	s := &selection{paths: paths, need: need, ranked: rank(paths, need), disjoint: newDomains(need.Survive, paths)}
	s.budget = maxSteps
	for _, c := range s.ranked {
		if s.disjoint.unknown(c) != 0 {
			c.missed |= survive
		}
	}
	return s
}

func (s *selection) mustSurvive() bool { return len(s.disjoint.kinds) > 0 }

// acceptable returns the candidates that miss no limit but the ignored ones, by rank.
func (s *selection) acceptable(ignored limit) []*candidate {
	return slices.DeleteFunc(slices.Clone(s.ranked), func(c *candidate) bool { return c.missed&^ignored != 0 })
}

// choose applies the rules that Select lists. It returns nil if nothing fits.
func (s *selection) choose() []*candidate {
	fit := s.acceptable(0)
	preferred := newDomains(s.need.Prefer.Survive, s.paths)
	if s.mustSurvive() || len(preferred.kinds) > 0 {
		if pair := bestPair(fit, s.disjoint, preferred); pair != nil {
			return pair
		}
	}
	if !s.mustSurvive() && len(fit) > 0 {
		return fit[:1]
	}
	if s.need.MinBandwidth > 0 {
		return s.combineBandwidth()
	}
	return nil
}
