package guarantees

import (
	"slices"

	"github.com/rdmaconn/rdmaconn/qos"
)

// maxPaths is the most paths that a connection can have.
const maxPaths = 8

// A trace is what a path was seen to cross.
type trace struct {
	routes     [2]route // towards the listener, and back
	components []*component
}

// A pathSet is some paths, as they were seen.
type pathSet []*trace

func (s pathSet) routes(direction int) []route {
	var routes []route
	for _, t := range s {
		same := func(r route) bool { return slices.Equal(r, t.routes[direction]) }
		if !slices.ContainsFunc(routes, same) {
			routes = append(routes, t.routes[direction])
		}
	}
	return routes
}

// without returns the paths that are left when c has failed.
func (s pathSet) without(c *component) pathSet {
	return slices.DeleteFunc(slices.Clone(s), func(t *trace) bool { return slices.Contains(t.components, c) })
}

// bandwidth returns what up to maxPaths paths can carry in their slower direction.
func (s pathSet) bandwidth() qos.Rate { return min(routedFlow(s.routes(0)), routedFlow(s.routes(1))) }

// worstBandwidth returns the least that is left after any one of the failures.
func (s pathSet) worstBandwidth(failures []*component) qos.Rate {
	worst := s.bandwidth()
	for _, c := range failures {
		if left := s.without(c); len(left) < len(s) {
			worst = min(worst, left.bandwidth())
		}
	}
	return worst
}

// fallsShort reports whether a cut shows that the paths, however many, have less than
// rate, either now or after one of the failures.
func (s pathSet) fallsShort(rate qos.Rate, failures []*component) bool {
	hasCut := func(s pathSet) bool { return hasCutBelow(s.routes(0), rate) || hasCutBelow(s.routes(1), rate) }
	return hasCut(s) || slices.ContainsFunc(failures, func(c *component) bool { return hasCut(s.without(c)) })
}

// A search tries every set of paths for one that keeps rate through each failure.
type search struct {
	rate     qos.Rate
	failures []*component
	// size is the most paths that the set may have.
	size int
	// steps is how many more it may take. It is negative if the search gave up.
	steps int
}

// find returns a set that has all of chosen and some of rest, or nil. Adding a path to
// a set never makes it worse, so only the largest sets need to be tried.
func (s *search) find(chosen, rest pathSet) pathSet {
	s.steps--
	if len(chosen) == s.size {
		rest = nil
	}
	all := slices.Concat(chosen, rest)
	if s.steps < 0 || all.fallsShort(s.rate, s.failures) {
		return nil
	}
	if len(all) <= s.size {
		if all.worstBandwidth(s.failures) < s.rate {
			return nil
		}
		return all
	}
	if found := s.find(chosen, rest[1:]); found != nil {
		return found
	}
	return s.find(slices.Concat(chosen, rest[:1]), rest[1:])
}
