package pathsel

import (
	"math"
	"slices"
)

// A load says how much of one row's capacity a unit of flow takes.
type load struct {
	row    int32
	weight float64
}

// A packing is a linear program: give each column a flow, so that the sum is greatest
// and no row's load is over its capacity. Filling one column after another does not
// solve it, since the first may take the capacity of two others.
type packing struct {
	capacities []float64
	columns    [][]load
	// enough, if not zero, is a total at which solve may stop.
	enough float64
}

// A solution is the result of a packing.
type solution struct {
	total float64
	// optimal means that no greater total exists.
	optimal bool
	// prices says for each row how much total grows with its capacity. The rows that
	// have a price are the bottlenecks.
	prices []float64
	// steps measures the work that was done.
	steps int
}

const (
	// tolerance is far above rounding errors, and far below any real price or weight.
	tolerance = 1e-9
	// greedyPivots is how often the most profitable variable is raised. From then on the
	// first profitable one is, which is slower but cannot cycle (Bland's rule).
	greedyPivots = 200
)

// A simplex is the state of the revised simplex method. Its variables are the columns'
// flows, followed by the unused capacity of each row.
type simplex struct {
	packing
	solution
	// basis holds for each row the variable that may be above zero, and values its value.
	basis  []int
	values []float64
	// inverse holds the columns of the basis's inverse matrix. Only those listed in
	// changed differ from the identity matrix, and the others are nil.
	inverse [][]float64
	changed []int
}

// solve returns the best solution, or the one that it has reached after about maxSteps.
func (p packing) solve(maxSteps int) solution {
	rows := len(p.capacities)
	s := simplex{packing: p, basis: make([]int, rows), values: slices.Clone(p.capacities)}
	s.inverse, s.prices = make([][]float64, rows), make([]float64, rows)
	for row := range s.basis {
		s.basis[row] = len(p.columns) + row
	}
	change := make([]float64, rows)
	for pivots := 0; s.steps < maxSteps && (p.enough == 0 || s.total < p.enough); pivots++ {
		variable, profit := s.entering(pivots < greedyPivots)
		if variable < 0 {
			s.optimal = true
			break
		}
		s.express(variable, change)
		row := s.leaving(change)
		if row < 0 {
			break
		}
		s.pivot(variable, profit, row, change)
	}
	for row, price := range s.prices {
		if price < tolerance {
			s.prices[row] = 0
		}
	}
	return s.solution
}

// entering returns a variable that raises the total, and by how much for each unit. It
// returns -1 if there is none.
func (s *simplex) entering(greedy bool) (variable int, profit float64) {
	variable = -1
	consider := func(v int, p float64) {
		if p > profit+tolerance && (greedy || variable < 0) {
			variable, profit = v, p
		}
	}
	for v, column := range s.columns {
		consider(v, 1-cost(column, s.prices))
		s.steps += len(column)
	}
	for row, price := range s.prices {
		consider(len(s.columns)+row, -price)
	}
	return variable, profit
}

// cost returns the price of a unit of flow that has these loads.
func cost(loads []load, prices []float64) (sum float64) {
	for _, l := range loads {
		sum += l.weight * prices[l.row]
	}
	return sum
}

// express sets change to how much each value falls when variable rises by one.
func (s *simplex) express(variable int, change []float64) {
	loads := []load{{int32(variable - len(s.columns)), 1}}
	if variable < len(s.columns) {
		loads = s.columns[variable]
	}
	clear(change)
	for _, l := range loads {
		if s.inverse[l.row] == nil {
			change[l.row] += l.weight
		}
		for row, x := range s.inverse[l.row] {
			change[row] += l.weight * x
		}
	}
	s.steps += len(loads) * len(change)
}

// leaving returns the row whose value reaches zero first, or -1.
func (s *simplex) leaving(change []float64) int {
	first, least := -1, math.Inf(1)
	for row, c := range change {
		if c < tolerance {
			continue
		}
		ratio := s.values[row] / c
		if ratio < least || (ratio == least && s.basis[row] < s.basis[first]) {
			first, least = row, ratio
		}
	}
	return first
}

// pivot puts variable into the basis, in place of that of row.
func (s *simplex) pivot(variable int, profit float64, row int, change []float64) {
	if s.inverse[row] == nil {
		s.inverse[row] = make([]float64, len(change))
		s.inverse[row][row] = 1
		s.changed = append(s.changed, row)
	}
	eliminate := func(column []float64) float64 {
		amount := column[row] / change[row]
		if amount != 0 {
			for i, c := range change {
				column[i] -= amount * c
			}
			column[row] = amount
			s.steps += len(change)
		}
		return amount
	}
	s.total += profit * eliminate(s.values)
	for _, i := range s.changed {
		s.prices[i] += profit * eliminate(s.inverse[i])
	}
	s.basis[row] = variable
}
