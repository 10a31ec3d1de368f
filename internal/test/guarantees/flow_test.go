package guarantees

import (
	"iter"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaconn/rdmaconn/qos"
)

// An edge is one direction of something that has a rate, such as a cable.
type edge struct {
	from, to string
	gbps     int64
	cable    bool
}

// A route is the edges that a path crosses in one direction, in any order.
type route []*edge

// maxFlow returns the most that could flow from source to sink if packets could take
// any route. It uses the method of Ford and Fulkerson.
func maxFlow(edges []*edge, source, sink string) qos.Rate {
	spare := map[[2]string]int64{}
	neighbours := map[string][]string{}
	for _, e := range edges {
		spare[[2]string{e.from, e.to}] += e.gbps
		neighbours[e.from] = append(neighbours[e.from], e.to)
		neighbours[e.to] = append(neighbours[e.to], e.from)
	}
	visited := map[string]bool{}
	var push func(node string, most int64) int64
	push = func(node string, most int64) int64 {
		if node == sink {
			return most
		}
		visited[node] = true
		for _, next := range neighbours[node] {
			out, back := [2]string{node, next}, [2]string{next, node}
			if visited[next] || spare[out] == 0 {
				continue
			}
			if pushed := push(next, min(most, spare[out])); pushed > 0 {
				spare[out] -= pushed
				spare[back] += pushed
				return pushed
			}
		}
		return 0
	}
	var total int64
	for {
		clear(visited)
		pushed := push(source, math.MaxInt64)
		if pushed == 0 {
			return qos.Rate(total) * qos.Gbps
		}
		total += pushed
	}
}

// hasCutBelow reports whether every route crosses one of a set of edges whose rates
// add up to less than rate. If so, the routes cannot carry that rate.
func hasCutBelow(routes []route, rate qos.Rate) bool {
	// An edge that one branch has tried need not be tried in the branches after it.
	tried := map[*edge]bool{}
	var search func(routes []route, rate qos.Rate) bool
	search = func(routes []route, rate qos.Rate) bool {
		if len(routes) == 0 {
			return rate > 0
		}
		for _, e := range routes[0] {
			left := rate - qos.Rate(e.gbps)*qos.Gbps
			if left <= 0 || tried[e] {
				continue
			}
			uncut := slices.DeleteFunc(slices.Clone(routes), func(r route) bool { return slices.Contains(r, e) })
			if search(uncut, left) {
				return true
			}
			tried[e] = true
			defer delete(tried, e)
		}
		return false
	}
	return search(routes, rate)
}

// A limit says that some routes together carry at most gbps. It has a bit for each.
type limit struct {
	routes uint64
	gbps   int64
}

// implies reports whether every flow that keeps to l also keeps to other.
func (l limit) implies(other limit) bool { return other.routes&^l.routes == 0 && l.gbps <= other.gbps }

// limitsOf returns the limits that the edges set, without those that another implies.
func limitsOf(routes []route) []limit {
	var limits []limit
	for _, e := range slices.Concat(routes...) {
		l := limit{gbps: e.gbps}
		for i, r := range routes {
			if slices.Contains(r, e) {
				l.routes |= 1 << i
			}
		}
		if !slices.ContainsFunc(limits, func(other limit) bool { return other.implies(l) }) {
			limits = append(slices.DeleteFunc(limits, l.implies), l)
		}
	}
	return limits
}

// routedFlow returns the most that can flow over fixed routes, rounded down to a bit
// a second. The possible flows form a polytope, and the best is at a vertex, where some
// k routes carry everything and fill k edges. It tries every such choice, in integers.
func routedFlow(routes []route) qos.Rate {
	limits := limitsOf(routes)
	var best qos.Rate
	for k := 1; k <= len(routes); k++ {
		for used := range subsets(len(routes), k) {
			for full := range subsets(len(limits), k) {
				best = max(best, flowAtVertex(limits, used, full))
			}
		}
		if hasCutBelow(routes, best+1) {
			break
		}
	}
	return best
}

// flowAtVertex returns the flow on the used routes that exactly fills the limits
// numbered in full. It returns 0 if there is no single such flow, or it is impossible.
func flowAtVertex(limits []limit, used, full []int) qos.Rate {
	k := len(used)
	var rows [maxPaths][maxPaths + 1]int64
	for i, l := range full {
		for j, r := range used {
			rows[i][j] = int64(limits[l].routes >> r & 1)
		}
		rows[i][k] = limits[l].gbps
	}
	divisor := eliminate(rows[:k])
	if divisor == 0 {
		return 0
	}
	var total int64
	for j := range used {
		if rows[j][k] < 0 {
			return 0
		}
		total += rows[j][k]
	}
	for _, l := range limits {
		var load int64
		for j, r := range used {
			load += rows[j][k] * int64(l.routes>>r&1)
		}
		if load > l.gbps*divisor {
			return 0
		}
	}
	return qos.Rate(total) * qos.Gbps / qos.Rate(divisor)
}

// eliminate solves k linear equations by Bareiss's method, which needs no fractions.
// Unknown i is then rows[i][k] divided by the result, which is 0 if there is no single
// solution and otherwise positive.
func eliminate(rows [][maxPaths + 1]int64) (divisor int64) {
	divisor = 1
	for i := range rows {
		next := slices.IndexFunc(rows[i:], func(row [maxPaths + 1]int64) bool { return row[i] != 0 })
		if next < 0 {
			return 0
		}
		rows[i], rows[i+next] = rows[i+next], rows[i]
		if rows[i][i] < 0 {
			for j := range rows[i] {
				rows[i][j] = -rows[i][j]
			}
		}
		pivot := rows[i]
		for r, row := range rows {
			if r == i {
				continue
			}
			for j := i; j <= len(rows); j++ {
				rows[r][j] = (row[j]*pivot[i] - row[i]*pivot[j]) / divisor
			}
		}
		divisor = pivot[i]
	}
	return divisor
}

// subsets yields each set of k numbers below n. It reuses the slice.
func subsets(n, k int) iter.Seq[[]int] {
	return func(yield func([]int) bool) {
		var extend func(set []int, from int) bool
		extend = func(set []int, from int) bool {
			if len(set) == k {
				return yield(set)
			}
			for i := from; i < n; i++ {
				if !extend(append(set, i), i+1) {
					return false
				}
			}
			return true
		}
		extend(make([]int, 0, k), 0)
	}
}

// The calculations that judge the library are themselves checked on cases worked by hand.
func TestFlowCalculations(t *testing.T) {
	cable := func(from, to string, gbps int64) *edge { return &edge{from, to, gbps, true} }
	x, y, z := cable("a", "1", 100), cable("1", "2", 100), cable("2", "b", 100)
	slow, bypass := cable("a", "1", 25), cable("1", "b", 10)
	assert.Equal(t, 100*qos.Gbps, maxFlow([]*edge{x, slow, y, z}, "a", "b"))
	assert.Equal(t, 110*qos.Gbps, maxFlow([]*edge{x, slow, y, z, bypass}, "a", "b"))
	assert.Zero(t, maxFlow([]*edge{x, y, z}, "b", "a"))

	for name, c := range map[string]struct {
		routes    []route
		flow, cut qos.Rate
	}{
		"no route":              {nil, 0, 0},
		"nothing shared":        {[]route{{x}, {y, slow}}, 125, 125},
		"one edge shared":       {[]route{{x, z}, {y, z}}, 100, 100},
		"the first is left out": {[]route{{x, y}, {x}, {y}}, 200, 200},
		"each carries a half":   {[]route{{x, y}, {y, z}, {z, x}}, 150, 200},
	} {
		assert.Equal(t, c.flow*qos.Gbps, routedFlow(c.routes), name)
		assert.False(t, hasCutBelow(c.routes, c.cut*qos.Gbps), name)
		assert.True(t, hasCutBelow(c.routes, c.cut*qos.Gbps+1), name)
	}
}
