package pathsel

import (
	"encoding/binary"
	"math"
	"slices"

	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A network holds the links that some paths cross in one direction, and the paths'
// routes over them. Links are numbered, so that their names are read only once.
type network struct {
	// links has the highest rate that any path states for each link, and capacities the
	// same as a number.
	links      []provider.Limit
	capacities []float64
	// routes holds the different routes, and routeOf the index of each path's.
	routes  []route
	routeOf []int32
	// rowOf is scratch space for newPacking.
	rowOf []int32
}

// A route is the links that a path crosses in one direction.
type route struct {
	// loads has a weight of 1 for each link, unless paths disagree about its rate. Each
	// then takes the share of the link's time that its own figure implies.
	loads []load
	// rate is that of the slowest link.
	rate float64
}

// A crossing is a link of one path, with the rate that is assumed for it.
type crossing struct {
	provider.Limit
	assumed qos.Rate
}

// bandwidthOf returns p's Bandwidth, lowered to its Limits if it is only reported.
func bandwidthOf(p *provider.Path) qos.Figure[qos.Rate] {
	bandwidth := p.Bandwidth
	if bandwidth.Source != qos.Reported {
		return bandwidth
	}
	for i := range p.Limits {
		if rate := p.Limits[i].Rate; rate.Known() && rate.Value < bandwidth.Value {
			bandwidth = rate
		}
	}
	return bandwidth
}

// carries reports whether p is known to have some bandwidth.
func carries(p *provider.Path) bool {
	return !unreachable(p) && p.Bandwidth.Known() && bandwidthOf(p).Value > 0
}

// appendCrossings appends the links that p crosses in one direction. p must carry something.
func appendCrossings(list []crossing, p *provider.Path, back bool) []crossing {
	bandwidth := bandwidthOf(p)
	// A reported bandwidth is usually that of one link, and says nothing of the other
	// direction. Any other bandwidth holds for both.
	explains := func(l provider.Limit) bool { return l.Rate.Known() && l.Rate.Value == bandwidth.Value }
	inDirection := func(l provider.Limit) bool { return l.Return == back }
	ofOneLink := bandwidth.Source == qos.Reported && slices.ContainsFunc(p.Limits, explains)
	if !ofOneLink || !slices.ContainsFunc(p.Limits, inDirection) {
		list = append(list, crossing{provider.Limit{Return: back, Rate: bandwidth}, bandwidth.Value})
	}
	for _, l := range p.Limits {
		if !inDirection(l) {
			continue
		}
		// A measured or configured bandwidth overrules a link that is said to be slower.
		if l.Rate.Known() && l.Rate.Value < bandwidth.Value {
			l.Rate = bandwidth
		}
		if l.Rate.Known() {
			list = append(list, crossing{l, l.Rate.Value})
		} else {
			list = append(list, crossing{l, bandwidth.Value})
		}
	}
	// A port is shared even if nothing states its rate, unless the path's limits say
	// which of the ports on that side its traffic crosses.
	for _, c := range p.Components {
		stated := func(l provider.Limit) bool { return l.Component.Kind == qos.Port && l.Component.Side == c.Side }
		if c.Kind == qos.Port && !slices.ContainsFunc(p.Limits, stated) {
			list = append(list, crossing{provider.Limit{Component: c, Return: back}, bandwidth.Value})
		}
	}
	return list
}

// newNetwork describes the traffic to the peer, or from it if back is set.
func newNetwork(cs []*candidate, back bool) *network {
	type linkKey struct {
		component qos.Component
		from      string
	}
	n := &network{routeOf: make([]int32, len(cs))}
	linkIDs := make(map[linkKey]int32)
	routeIDs := make(map[string]int32)
	var (
		crossings []crossing
		loads     []load // with the assumed rates in place of weights
		routeKey  []byte
	)
	for i, c := range cs {
		crossings = appendCrossings(crossings[:0], c.path, back)
		loads, routeKey = loads[:0], routeKey[:0]
		for _, x := range crossings {
			key := linkKey{x.Component.Identity(), x.From}
			id, seen := linkIDs[key]
			if !seen {
				id = int32(len(n.links))
				n.links, n.capacities = append(n.links, x.Limit), append(n.capacities, 0)
			}
			if !seen && x.Component != (qos.Component{}) {
				linkIDs[key] = id
			}
			rate := float64(x.assumed)
			if rate > n.capacities[id] {
				n.links[id], n.capacities[id] = x.Limit, rate
			}
			if again := slices.IndexFunc(loads, func(l load) bool { return l.row == id }); again >= 0 {
				loads[again].weight = min(loads[again].weight, rate)
			} else {
				loads = append(loads, load{id, rate})
			}
			routeKey = binary.AppendVarint(binary.AppendVarint(routeKey, int64(id)), int64(x.assumed))
		}
		id, seen := routeIDs[string(routeKey)]
		if !seen {
			id = int32(len(n.routes))
			routeIDs[string(routeKey)] = id
			n.routes = append(n.routes, route{loads: slices.Clone(loads), rate: math.Inf(1)})
		}
		n.routeOf[i] = id
	}
	for i := range n.routes {
		r := &n.routes[i]
		for j, l := range r.loads {
			r.rate = min(r.rate, l.weight)
			r.loads[j].weight = n.capacities[l.row] / l.weight
		}
	}
	n.rowOf = make([]int32, len(n.links))
	return n
}

// route returns the route of the path with index i.
func (n *network) route(i int) *route { return &n.routes[n.routeOf[i]] }

// newPacking returns a packing with a column for each of the routes, and the link that
// each of its rows stands for.
func (n *network) newPacking(routes []*route) (p packing, links []int32) {
	total := 0
	for _, r := range routes {
		total += len(r.loads) + 1
	}
	all := make([]load, 0, total)
	p.columns = make([][]load, len(routes))
	for i, r := range routes {
		start := len(all)
		for _, l := range r.loads {
			if n.rowOf[l.row] == 0 {
				links = append(links, l.row)
				p.capacities = append(p.capacities, n.capacities[l.row])
				n.rowOf[l.row] = int32(len(links))
			}
			all = append(all, load{n.rowOf[l.row] - 1, l.weight})
		}
		all = append(all, load{}) // room for the caller to add a load
		p.columns[i] = all[start : len(all)-1 : len(all)]
	}
	for _, link := range links {
		n.rowOf[link] = 0
	}
	return p, links
}
