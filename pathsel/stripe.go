package pathsel

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/rdmaconn/rdmaconn/qos"
)

// maxSteps bounds the search for paths that add up to a bandwidth, which can take
// exponential time. Hosts with eight ports each need far fewer steps.
const maxSteps = 1 << 18

// stripeable returns the candidates that can carry a share of the traffic, and
// the kinds that two of them must not have in common.
func (s *selection) stripeable() ([]*candidate, *domains) {
	disjoint := newDomains(s.need.Survive.And(qos.Port), s.paths)
	hasUnknown := func(c *candidate) bool { return disjoint.unknown(c) != 0 }
	return slices.DeleteFunc(s.acceptable(minBandwidth), hasUnknown), disjoint
}

// addStripes adds to set, in order of rank, each path that shares no port with those in it.
func (s *selection) addStripes(set []*candidate) []*candidate {
	others, disjoint := s.stripeable()
	set = slices.Clone(set)
	for _, c := range others {
		conflicts := func(in *candidate) bool {
			return disjoint.unknown(in) != 0 ||
				!maybeSameListener(in.path, c.path) ||
				disjoint.shared(in.path.Components, c.path) != nil
		}
		if len(set) < maxChosen && !slices.ContainsFunc(set, conflicts) {
			set = append(set, c)
		}
	}
	return set
}

// combineBandwidth returns the fewest paths that have MinBandwidth together, or nil.
func (s *selection) combineBandwidth() []*candidate {
	cs, disjoint := s.stripeable()
	cs = slices.DeleteFunc(cs, func(c *candidate) bool {
		return !c.path.Bandwidth.Known() || c.path.Bandwidth.Value <= 0
	})
	slices.SortStableFunc(cs, func(a, b *candidate) int {
		return cmp.Compare(b.path.Bandwidth.Value, a.path.Bandwidth.Value)
	})
	cs = withoutDuplicates(cs, disjoint)

	search := sumSearch{
		selection:      s,
		cs:             cs,
		index:          newComponentIndex(cs, disjoint),
		otherListeners: otherListeners(cs),
		stepsLeft:      maxSteps,
	}
	all := fullBitset(len(cs))
	for size := 2; size <= min(maxChosen, len(cs)); size++ {
		set := search.extend(nil, 0, slices.Clone(all), size)
		if set != nil {
			slices.SortFunc(set, func(a, b *candidate) int {
				return slices.Index(s.ranked, a) - slices.Index(s.ranked, b)
			})
			return set
		}
	}
	return nil
}

// withoutDuplicates keeps only the first of the candidates that have the same listener
// and components.
func withoutDuplicates(cs []*candidate, d *domains) []*candidate {
	seen := make(map[string]bool)
	var distinct []*candidate
	for _, c := range cs {
		if key := fmt.Sprint(c.path.Listener, d.componentsOf(c)); !seen[key] {
			seen[key] = true
			distinct = append(distinct, c)
		}
	}
	return distinct
}

// A sumSearch is a depth-first search for paths that add up to MinBandwidth. Its
// candidates are sorted by bandwidth, the highest first.
type sumSearch struct {
	*selection
	cs             []*candidate
	index          *componentIndex
	otherListeners func(uint64) bitset
	stepsLeft      int
}

// extend adds up to room of the remaining candidates to set, whose bandwidth is sum. It
// returns the first set that reaches MinBandwidth, or nil. It follows a branch that
// cannot get there only if that may raise bestSum, which a NoPathError reports.
func (s *sumSearch) extend(set []*candidate, sum qos.Rate, remaining bitset, room int) []*candidate {
	s.bestSum = max(s.bestSum, sum)
	if sum >= s.need.MinBandwidth {
		return set
	}
	for i := remaining.first(); i >= 0 && room > 0; i = remaining.first() {
		remaining.unset(i)
		c := s.cs[i]
		bandwidth := min(c.path.Bandwidth.Value, math.MaxInt64/maxChosen) // so that no sum overflows
		if sum+bandwidth*qos.Rate(room) <= s.bestSum {
			break
		}
		s.stepsLeft -= 1 + len(remaining)/8 // a step costs more with larger bitsets
		if s.stepsLeft < 0 {
			s.hitStepLimit = true
			break
		}
		if len(set) == 0 && s.mustSurvive() {
			bandwidth = 0 // in the worst case, the fastest path is the one that fails
		}
		rest := slices.Clone(remaining)
		s.index.removeSharing(rest, i, 0)
		if c.path.Listener != 0 {
			remove(rest, s.otherListeners(c.path.Listener))
		}
		if found := s.extend(append(set, c), sum+bandwidth, rest, room-1); found != nil {
			return found
		}
	}
	return nil
}
