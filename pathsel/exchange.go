package pathsel

import (
	"math"
	"math/rand/v2"
	"slices"
)

const (
	// sampleSize is the most candidates among which exchange chooses one.
	sampleSize = 512
	// wanderOdds says how rarely exchange keeps a worse set, which lets it leave one that
	// no single exchange improves.
	wanderOdds = 50
)

// exchange fills a set, and then replaces members at random for so many steps. It returns
// the best set that it met, with its worst flow. It proves nothing, but it often finds a set
// where the depth-first search is stuck beneath a bad first choice. Its random numbers are
// the same on every call.
func (s *setSearch) exchange(all []int, steps int) (best []int, bestFlow flow) {
	random := rand.New(rand.NewPCG(1, 1))
	all = slices.Clone(all)
	bestFlow = worst(s.flows(nil))
	var set []int
	deficit := math.Inf(1)
	for limit := s.steps + steps; bestFlow.rate < s.target; {
		next := slices.Clone(set)
		random.Shuffle(len(next), func(i, j int) { next[i], next[j] = next[j], next[i] })
		next = s.fill(next[min(len(next), 1+random.IntN(2)):], all, random)

		flows := s.flows(next)
		if f := worst(flows); f.rate > bestFlow.rate {
			best, bestFlow = next, f
		}
		var nextDeficit float64
		for _, f := range flows {
			nextDeficit += float64(max(0, s.target-f.rate))
		}
		if nextDeficit <= deficit || random.IntN(wanderOdds) == 0 {
			set, deficit = next, nextDeficit
		}
		if s.steps > limit {
			break
		}
	}
	return best, bestFlow
}

// fill adds to set the most promising of a sample of all, which it shuffles, until set has
// the bandwidth or is full.
func (s *setSearch) fill(set, all []int, random *rand.Rand) []int {
	for len(set) < maxChosen {
		var sample []int
		for place := range min(len(all), sampleSize) {
			other := place + random.IntN(len(all)-place)
			all[place], all[other] = all[other], all[place]
			i := all[place]
			conflicts := func(j int) bool { return i == j || !s.compatible(s.cs[i], s.cs[j]) }
			if !slices.ContainsFunc(set, conflicts) {
				sample = append(sample, i)
			}
			s.steps += stepsPerCandidate * len(set)
		}
		short := s.shortFlows(set)
		if len(short) == 0 {
			break
		}
		helpers := s.helpers(set, sample, short)
		if len(helpers) == 0 {
			break
		}
		set = append(set, helpers[0])
	}
	return set
}

// withoutSpares removes the members without which set still has the bandwidth.
func (s *setSearch) withoutSpares(set []int) []int {
	for place := len(set) - 1; place >= 0; place-- {
		if smaller := slices.Delete(slices.Clone(set), place, place+1); len(s.shortFlows(smaller)) == 0 {
			set = smaller
		}
	}
	return set
}
