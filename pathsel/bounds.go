package pathsel

import (
	"cmp"
	"math"
	"slices"
)

// The bounds in this file never understate what a set can carry. Most rest on one fact.
// Give each link any price that is not negative. A path then gains its rate, times the
// amount by which the prices on its route fall short of 1. No set carries more than the
// price of all the capacity plus the gains of its paths.

const (
	// stepsPerCandidate is the cost of looking at one candidate's route.
	stepsPerCandidate = 16
	// maxRelaxed is the most scenarios for which relax solves a linear program.
	maxRelaxed = 4
)

// under reports whether a bound is under the target by more than a rounding error.
func (s *setSearch) under(bound float64) bool { return bound*(1+1e-13)+0.01 < float64(s.target) }

// prices returns the price of each link of f's network.
func (f flow) prices() []float64 {
	prices := make([]float64, len(f.links))
	for _, b := range f.bottlenecks {
		prices[b.link] = b.price
	}
	return prices
}

// gain returns what candidate i gains in sc at these prices.
func (m *flowModel) gain(i int, sc scenario, prices []float64) float64 {
	m.steps += stepsPerCandidate
	r := sc.route(i)
	unpriced := 1 - cost(r.loads, prices)
	if unpriced <= 0 || !m.survives(i, sc.lost) {
		return 0
	}
	return r.rate * unpriced
}

// keepPromising removes from remaining the candidates that, by f's prices, cannot be
// among room more paths that bring set to the target.
func (s *setSearch) keepPromising(set, remaining []int, room int, f flow) []int {
	prices := f.prices()
	var base float64
	for _, b := range f.bottlenecks {
		base += b.price * f.capacities[b.link]
	}
	for _, i := range set {
		base += s.gain(i, f.scenario, prices)
	}
	greatest := make([]float64, room) // in ascending order
	for _, i := range remaining {
		if gain := s.gain(i, f.scenario, prices); gain > greatest[0] {
			greatest[0] = gain
			slices.Sort(greatest)
		}
	}
	for _, gain := range greatest[1:] {
		base += gain
	}
	if !s.under(base) {
		return remaining
	}
	return slices.DeleteFunc(remaining, func(i int) bool {
		return s.under(base + min(greatest[0], s.gain(i, f.scenario, prices)))
	})
}

// spare returns the capacity that each link would have left if all of set ran at full
// rate, which may be negative, and the sum of those rates.
func (m *flowModel) spare(set []int, sc scenario) (spare []float64, sum float64) {
	spare = slices.Clone(sc.capacities)
	m.steps += len(spare)
	for _, r := range m.survivingRoutes(set, sc) {
		sum += r.rate
		for _, l := range r.loads {
			spare[l.row] -= r.rate
		}
	}
	return spare, sum
}

// headroom returns the least spare capacity on candidate i's route, up to its rate.
func (m *flowModel) headroom(i int, sc scenario, spare []float64) float64 {
	m.steps += stepsPerCandidate
	if !m.survives(i, sc.lost) {
		return 0
	}
	r := sc.route(i)
	least := r.rate
	for _, l := range r.loads {
		if spare[l.row] < least {
			least = spare[l.row]
		}
	}
	return least
}

// keepWithHeadroom is like keepPromising, with a price of 1 on each candidate's fullest link.
func (s *setSearch) keepWithHeadroom(set, remaining []int, room int, sc scenario) []int {
	spare, sum := s.spare(set, sc)
	others := sum + float64(room-1)*sc.fastestOf(remaining)
	return slices.DeleteFunc(remaining, func(i int) bool { return s.under(others + s.headroom(i, sc, spare)) })
}

// relax returns the remaining candidates that are promising at the prices of a linear
// program, for the first few of the flows' scenarios.
func (s *setSearch) relax(set, remaining []int, room int, flows []flow) []int {
	remaining = slices.Clone(remaining)
	relaxed := 0
	for _, f := range flows {
		if len(remaining) > 0 && (f.lost == noLoss || relaxed < maxRelaxed) {
			remaining = s.keepPromising(set, remaining, room, s.relaxedFlow(set, remaining, room, f.scenario))
			relaxed++
		}
	}
	return remaining
}

// anyNumber is a room that does not limit the number of paths.
const anyNumber = 0

// relaxedFlow returns what set and the remaining candidates could carry, if a path that
// runs at a part of its rate took only that part of a place in room.
func (m *flowModel) relaxedFlow(set, remaining []int, room int, sc scenario) flow {
	routes := m.survivingRoutes(set, sc)
	fixed := len(routes)
	seen := make([]bool, len(sc.routes))
	for _, i := range remaining {
		if id := sc.routeOf[i]; !seen[id] && m.survives(i, sc.lost) {
			seen[id] = true
			routes = append(routes, &sc.routes[id])
		}
	}
	m.steps += stepsPerCandidate * len(remaining)
	p, links := sc.newPacking(routes, fixed)
	places := int32(len(p.capacities))
	p.capacities = append(p.capacities, float64(cmp.Or(room, len(remaining)))*sc.fastest)
	for i := fixed; i < len(routes); i++ {
		p.columns[i] = append(p.columns[i], load{places, sc.fastest / routes[i].rate})
	}
	solved := p.solve(maxStepsPerBound)
	if !solved.optimal {
		solved.total = math.Inf(1)
	}
	return m.newFlow(sc, solved, links)
}

// ceiling returns the least of what all the candidates together can carry in a scenario.
// It tries the losses that take down the most candidates, for as long as its steps last,
// and none once a flow is under the target.
func (s *setSearch) ceiling(all []int) flow {
	users := make([]int, len(s.failures.components))
	for _, i := range all {
		for _, id := range s.failures.componentsOf(s.cs[i]) {
			users[id]++
		}
	}
	losses := make([]int32, len(users))
	for id := range losses {
		losses[id] = int32(id)
	}
	slices.SortStableFunc(losses, func(a, b int32) int { return users[b] - users[a] })

	least := flow{rate: math.MaxInt64}
	try := func(lost int32) {
		for _, n := range s.networks {
			least = worst([]flow{least, s.relaxedFlow(nil, all, anyNumber, scenario{n, lost})})
		}
	}
	stepLimit := s.steps + s.budget/8
	try(noLoss)
	for _, lost := range losses {
		try(lost)
		if least.rate < s.target || s.steps > stepLimit {
			break
		}
	}
	return least
}

// canSpread reports whether room more paths may be found that leave s.fewest after any
// loss. Eight paths over four spine switches, for one, cannot leave seven.
func (s *setSearch) canSpread(set, remaining []int, room int) bool {
	if len(remaining) == 0 || len(s.failures.kinds) == 0 {
		return len(remaining) > 0
	}
	// Each component may carry as many paths as the set can do without.
	p := packing{capacities: make([]float64, len(s.failures.components))}
	for id := range p.capacities {
		p.capacities[id] = float64(len(set) + room - s.fewest)
	}
	for _, i := range set {
		for _, id := range s.failures.componentsOf(s.cs[i]) {
			p.capacities[id] = max(0, p.capacities[id]-1)
		}
	}
	for _, i := range remaining {
		p.columns = append(p.columns, s.failureLoads[i])
	}
	p.enough = float64(room)
	solved := p.solve(maxStepsPerBound)
	s.steps += solved.steps
	return !solved.optimal || solved.total > float64(room)-1e-6
}
