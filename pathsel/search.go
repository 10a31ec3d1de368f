package pathsel

import (
	"cmp"
	"math/bits"
	"slices"

	"github.com/rdmaconn/rdmaconn/qos"
)

// The search for a set can take exponential time, so its steps are limited. A step is
// about one arithmetic operation.
const (
	// maxSteps is divided among the parts of the search, and is about a second's work. A
	// sixteenth goes to each size of set, an eighth to ceiling, and a quarter each to
	// exchange and to the last attempt.
	maxSteps = 1 << 29
	// maxStepsPerBound is for one linear program over all the candidates.
	maxStepsPerBound = 1 << 23
)

// A setSearch looks for the fewest candidates that have a bandwidth together. It is a
// depth-first search that drops a candidate once a bound shows that no set with it can
// have the bandwidth.
type setSearch struct {
	*flowModel
	// compatible reports whether two candidates may be in one set.
	compatible func(a, b *candidate) bool
	target     qos.Rate
	// fewest is a lower bound on the paths that must be left after any loss.
	fewest int
	// budget is maxSteps, except in tests.
	budget int
	// stepLimit is the value of steps at which the search stops, and gaveUp says that it has.
	stepLimit int
	gaveUp    bool
}

// find returns a set of the candidates in all that has the bandwidth, or nil. It is the
// smallest, unless the search ran out of steps for a smaller size.
func (s *setSearch) find(all []int) []int {
	s.fewest = 1
	for s.fewest < maxChosen && len(s.relax(nil, all, s.fewest, s.flows(nil))) == 0 {
		s.fewest++
	}
	for size := s.fewest; size <= maxChosen; size++ {
		if set := s.attempt(all, size, s.budget/16); set != nil {
			return set
		}
	}
	if !s.gaveUp {
		return nil
	}
	if set, f := s.exchange(all, s.budget/4); f.rate >= s.target {
		return s.withoutSpares(set)
	}
	return s.attempt(all, maxChosen, s.budget/4)
}

// attempt looks for a set of up to size paths, for so many steps.
func (s *setSearch) attempt(all []int, size, steps int) []int {
	s.gaveUp = false
	s.stepLimit = s.steps + steps
	if !s.canSpread(nil, all, size) {
		return nil
	}
	return s.extend(nil, all, size)
}

// shortFlows returns those of set's flows that are under the target, the least first.
func (s *setSearch) shortFlows(set []int) []flow {
	short := slices.DeleteFunc(s.flows(set), func(f flow) bool { return f.rate >= s.target })
	slices.SortStableFunc(short, func(a, b flow) int { return cmp.Compare(a.rate, b.rate) })
	return short
}

// extend adds up to room of the remaining candidates to set. It returns the first set
// that has the bandwidth, or nil.
func (s *setSearch) extend(set, remaining []int, room int) []int {
	short := s.shortFlows(set)
	if len(short) == 0 {
		return set
	}
	if room == 0 || s.under(float64(short[0].rate+1)+float64(room)*short[0].fastest) {
		return nil
	}
	remaining = s.compatibleWithLast(set, remaining)
	for _, f := range short {
		remaining = s.keepPromising(set, remaining, room, f)
		remaining = s.keepWithHeadroom(set, remaining, room, f.scenario)
	}
	for tried, next := range s.helpers(set, remaining, short) {
		if s.steps > s.stepLimit {
			s.gaveUp = true
			return nil
		}
		// The stronger bounds are slow. They are computed once the most promising candidate
		// has failed, and again whenever twice as many have.
		if bits.OnesCount(uint(tried)) == 1 {
			remaining = s.relax(set, remaining, room, short)
			if !s.canSpread(set, remaining, room) {
				return nil
			}
		}
		place, found := slices.BinarySearch(remaining, next)
		if !found {
			continue
		}
		// Every set with next is tried here, so the later branches leave it out.
		remaining = slices.Delete(remaining, place, place+1)
		if found := s.extend(append(set, next), remaining, room-1); found != nil {
			return found
		}
	}
	return nil
}

// compatibleWithLast returns a copy of remaining, without the candidates that cannot be
// in a set with the one that was added last.
func (s *setSearch) compatibleWithLast(set, remaining []int) []int {
	s.steps += stepsPerCandidate * len(remaining)
	return slices.DeleteFunc(slices.Clone(remaining), func(i int) bool {
		return len(set) > 0 && !s.compatible(s.cs[set[len(set)-1]], s.cs[i])
	})
}

// helpers returns the remaining candidates that may raise the least of set's short flows.
// Any larger set that has the bandwidth includes one of them. Those with the most
// headroom come first.
func (s *setSearch) helpers(set, remaining []int, short []flow) []int {
	type helper struct {
		index    int
		headroom float64
	}
	var list []helper
	prices := short[0].prices()
	for _, i := range remaining {
		if s.gain(i, short[0].scenario, prices) > 0 {
			list = append(list, helper{index: i})
		}
	}
	for _, f := range short {
		spare, _ := s.spare(set, f.scenario)
		for place, h := range list {
			list[place].headroom += max(0, s.headroom(h.index, f.scenario, spare))
		}
	}
	slices.SortStableFunc(list, func(a, b helper) int { return cmp.Compare(b.headroom, a.headroom) })
	indexes := make([]int, len(list))
	for place, h := range list {
		indexes[place] = h.index
	}
	return indexes
}
