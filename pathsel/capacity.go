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

// A Capacity says what can flow through a set of paths.
type Capacity struct {
	// Bandwidth is that of the slower direction. It is unknown if that of a path is, or
	// if a path's components of a kind that is to be survived are.
	Bandwidth qos.Figure[qos.Rate]
	// Bottlenecks are the links that together hold the paths to Bandwidth. Where links
	// in a row are equally slow, only one of them is listed.
	Bottlenecks []provider.Limit
	// Lost is the component whose failure leaves the least. It is zero if no failure
	// lowers Bandwidth.
	Lost qos.Component
	// SharingUnseen means that the paths cross links that are not known, such as those in
	// the middle of an Ethernet. If they share one of those, they may have less.
	SharingUnseen bool
}

// CapacityOf returns what can flow through up to 8 paths at once, after the worst
// failure of one component of the kinds in survive. A port, a cable or an adapter that
// several paths cross counts once in each direction. An unreachable path carries nothing.
func CapacityOf(paths []provider.Path, survive qos.Domains) (Capacity, error) {
	if len(paths) > maxChosen {
		return Capacity{}, fmt.Errorf("pathsel: a set of %d paths is over the limit of %d", len(paths), maxChosen)
	}
	if err := survive.Validate(); err != nil {
		return Capacity{}, err
	}
	failures := newDomains(dial.ResolveKinds(survive, paths), paths)
	var cs []*candidate
	var set []int
	for i := range paths {
		c := &candidate{path: &paths[i], order: i}
		known := c.path.Bandwidth.Known() && failures.unknown(c) == 0
		if !known && !unreachable(c.path) {
			return Capacity{SharingUnseen: true}, nil
		}
		if carries(c.path) {
			set = append(set, len(cs))
			cs = append(cs, c)
		}
	}
	m := newFlowModel(cs, failures)
	c := m.describe(worst(m.flows(set)))
	c.SharingUnseen = slices.ContainsFunc(cs, func(c *candidate) bool { return partlyUnseen(c.path) })
	return c, nil
}

func partlyUnseen(p *provider.Path) bool {
	hasPort := func(side qos.Side) bool {
		return slices.ContainsFunc(p.Limits, func(l provider.Limit) bool {
			return l.Component.Kind == qos.Port && l.Component.Side == side
		})
	}
	return p.MiddleUnseen || !hasPort(qos.Local) || !hasPort(qos.Remote)
}

// A flowModel computes what flows through sets of its candidates. A set is a list of
// indexes into cs.
type flowModel struct {
	cs []*candidate
	// networks holds the direction to the peer, and that from it.
	networks [2]*network
	// failures holds the components that may be lost.
	failures *domains
	// failureLoads holds each candidate's components, as a column of a packing.
	failureLoads [][]load
	// steps measures the work that has been done.
	steps int
}

// newFlowModel takes candidates that each carry something.
func newFlowModel(cs []*candidate, failures *domains) *flowModel {
	m := &flowModel{cs: cs, networks: [2]*network{newNetwork(cs, false), newNetwork(cs, true)}, failures: failures}
	m.failureLoads = make([][]load, len(cs))
	all := make([]load, 0, len(failures.ids))
	for i, c := range cs {
		start := len(all)
		for _, id := range failures.componentsOf(c) {
			all = append(all, load{id, 1})
		}
		m.failureLoads[i] = all[start:]
	}
	return m
}

// A scenario is one direction of traffic, after the loss of at most one component.
type scenario struct {
	*network
	// lost is an id in flowModel.failures, or noLoss.
	lost int32
}

const noLoss = -1

// A flow is what some paths carry in a scenario.
type flow struct {
	scenario
	rate        qos.Rate
	bottlenecks []bottleneck
	// own holds the paths' own limits that are bottlenecks too.
	own []qos.Figure[qos.Rate]
}

// A bottleneck is a link, and how much a flow grows with its capacity.
type bottleneck struct {
	link  int32
	price float64
}

// survives reports whether candidate i works without the component lost.
func (m *flowModel) survives(i int, lost int32) bool {
	return lost == noLoss || !slices.Contains(m.failures.componentsOf(m.cs[i]), lost)
}

// scenarios returns the scenarios that differ for set, first those without a loss. Of
// the components that take down the same paths, only the first is lost in one.
func (m *flowModel) scenarios(set []int) []scenario {
	list := []scenario{{m.networks[0], noLoss}, {m.networks[1], noLoss}}
	var seen [1 << maxChosen]bool
	for _, i := range set {
		for _, lost := range m.failures.componentsOf(m.cs[i]) {
			survivors := 0
			for place, j := range set {
				if m.survives(j, lost) {
					survivors |= 1 << place
				}
			}
			if !seen[survivors] {
				seen[survivors] = true
				list = append(list, scenario{m.networks[0], lost}, scenario{m.networks[1], lost})
			}
		}
	}
	return list
}

// flows returns set's flow in each of its scenarios.
func (m *flowModel) flows(set []int) []flow {
	var flows []flow
	for _, sc := range m.scenarios(set) {
		flows = append(flows, m.flow(set, sc))
	}
	return flows
}

// survivingRoutes returns the routes of those in set that work in sc.
func (m *flowModel) survivingRoutes(set []int, sc scenario) []*route {
	routes := make([]*route, 0, len(set))
	for _, i := range set {
		if m.survives(i, sc.lost) {
			routes = append(routes, sc.route(i))
		}
	}
	return routes
}

func (m *flowModel) flow(set []int, sc scenario) flow {
	routes := m.survivingRoutes(set, sc)
	p, links := sc.newPacking(routes, len(routes))
	solved := p.solve(maxStepsPerBound)
	f := m.newFlow(sc, solved, links)
	for i, r := range routes {
		if r.own.Known() && solved.prices[p.columns[i][0].row] > 0 {
			f.own = append(f.own, r.own)
		}
	}
	return f
}

// stepsPerPacking is the cost of setting up a packing, in steps of solving it.
const stepsPerPacking = 2000

// newFlow interprets the solution of a packing whose first rows stand for links.
func (m *flowModel) newFlow(sc scenario, s solution, links []int32) flow {
	m.steps += stepsPerPacking + s.steps
	f := flow{scenario: sc, rate: wholeRate(s.total)}
	for row, link := range links {
		if price := s.prices[row]; price > 0 && link != ownRow {
			f.bottlenecks = append(f.bottlenecks, bottleneck{link, price})
		}
	}
	return f
}

// wholeRate rounds down to a whole bit per second. The flow of 8 paths is a fraction with
// a denominator of at most 56, so one that is within 0.01 of a whole number is that number.
func wholeRate(rate float64) qos.Rate {
	if rate >= math.MaxInt64 {
		return math.MaxInt64
	}
	return qos.Rate(rate + 0.01)
}

// worst returns the first of the least flows.
func worst(flows []flow) flow {
	return slices.MinFunc(flows, func(a, b flow) int { return cmp.Compare(a.rate, b.rate) })
}

// describe names what limits f. The bandwidth has the source of the first bottleneck.
func (m *flowModel) describe(f flow) Capacity {
	var c Capacity
	for _, b := range f.bottlenecks {
		c.Bottlenecks = append(c.Bottlenecks, f.links[b.link])
	}
	for _, rate := range f.own {
		c.Bottlenecks = append(c.Bottlenecks, provider.Limit{Return: f.back, Rate: rate})
	}
	var source qos.Source
	for _, l := range c.Bottlenecks {
		source = cmp.Or(source, l.Rate.Source)
	}
	if len(m.cs) > 0 {
		source = cmp.Or(source, m.cs[0].path.Bandwidth.Source)
	}
	c.Bandwidth = qos.Figure[qos.Rate]{Value: f.rate, Source: cmp.Or(source, qos.Reported)}
	if f.lost != noLoss {
		c.Lost = *m.failures.components[f.lost]
	}
	return c
}
