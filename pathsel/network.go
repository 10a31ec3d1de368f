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
	// back is set for the traffic from the peer.
	back bool
	// links has the highest rate that any path states for each link, and capacities the
	// same as a number.
	links      []provider.Limit
	capacities []float64
	// routes holds the different routes, and routeOf the index of each path's.
	routes  []route
	routeOf []int32
	// fastest is the highest rate of a route.
	fastest float64
	// rowOf is scratch space for newPacking.
	rowOf []int32
}

// A route is the links that a path crosses in one direction.
type route struct {
	// loads has a weight of 1 for each link, unless paths disagree about its rate. Each
	// then takes the share of the link's time that its own figure implies.
	loads []load
	// own is the limit that each path on the route has to itself, if there is one.
	own qos.Figure[qos.Rate]
	// rate is the least of own and the links' rates.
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

// ownRate returns the limit that p has to itself in one direction, if it has one.
func ownRate(p *provider.Path, back bool) qos.Figure[qos.Rate] {
	bandwidth := bandwidthOf(p)
	// A reported bandwidth is usually that of one link, and says nothing of the other
	// direction. Any other bandwidth holds for both.
	var own qos.Figure[qos.Rate]
	var explained, stated bool
	for i := range p.Limits {
		l := &p.Limits[i]
		if !l.Rate.Known() {
			continue
		}
		explained = explained || l.Rate.Value == bandwidth.Value
		stated = stated || l.Return == back
		if l.Return == back && l.Component.Kind == "" && (!own.Known() || l.Rate.Value < own.Value) {
			own = l.Rate
		}
	}
	if bandwidth.Source != qos.Reported || !explained || !stated {
		return bandwidth
	}
	return own
}

// appendCrossings appends the links that p crosses in one direction. p must carry something.
func appendCrossings(list []crossing, p *provider.Path, back bool) []crossing {
	bandwidth := bandwidthOf(p)
	slowest := qos.Rate(math.MaxInt64)
	for i := range p.Limits {
		if l := &p.Limits[i]; l.Return == back && l.Rate.Known() && l.Component.Kind != "" {
			slowest = min(slowest, l.Rate.Value)
		}
	}
	var statesPort [sides]bool
	for _, l := range p.Limits {
		isPort := l.Component.Kind == qos.Port
		if isPort {
			statesPort[l.Component.Side%sides] = true
		}
		if l.Return != back || l.Component.Kind == "" {
			continue
		}
		// A measured or configured bandwidth overrules the links that are said to be slower.
		// If it is lower than all of them, the cause is unknown and may be shared. It is put
		// down to the slowest links, and to the ports if the middle is unseen.
		suspect := l.Rate.Value <= max(slowest, bandwidth.Value) || (isPort && p.MiddleUnseen)
		if bandwidth.Source != qos.Reported && suspect && l.Rate.Value != bandwidth.Value {
			l.Rate = qos.Figure[qos.Rate]{}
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
		if c.Kind == qos.Port && !statesPort[c.Side%sides] {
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
	n := &network{back: back, routeOf: make([]int32, len(cs))}
	linkIDs := make(map[linkKey]int32)
	routeIDs := make(map[string]int32)
	var (
		crossings []crossing
		loads     []load // with the assumed rates in place of weights
		routeKey  []byte
	)
	for i, c := range cs {
		crossings = appendCrossings(crossings[:0], c.path, back)
		own := ownRate(c.path, back)
		loads = loads[:0]
		routeKey = binary.AppendVarint(append(routeKey[:0], byte(own.Source)), int64(own.Value))
		for _, x := range crossings {
			key := linkKey{x.Component.Identity(), x.From}
			id, seen := linkIDs[key]
			if !seen {
				id = int32(len(n.links))
				n.links, n.capacities = append(n.links, x.Limit), append(n.capacities, 0)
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
			n.routes = append(n.routes, route{loads: slices.Clone(loads), own: own, rate: math.Inf(1)})
		}
		n.routeOf[i] = id
	}
	for i := range n.routes {
		r := &n.routes[i]
		if r.own.Known() {
			r.rate = float64(r.own.Value)
		}
		for j, l := range r.loads {
			r.rate = min(r.rate, l.weight)
			r.loads[j].weight = n.capacities[l.row] / l.weight
		}
		n.fastest = max(n.fastest, r.rate)
	}
	n.rowOf = make([]int32, len(n.links))
	return n
}

// route returns the route of the path with index i.
func (n *network) route(i int) *route { return &n.routes[n.routeOf[i]] }

// fastestOf returns the highest rate among the routes of some paths.
func (n *network) fastestOf(paths []int) (rate float64) {
	for _, i := range paths {
		if r := n.route(i); r.rate > rate {
			rate = r.rate
		}
	}
	return rate
}

// ownRow stands in place of a link for a row that holds a path's own limit.
const ownRow = -1

// newPacking returns a packing with a column for each of the routes, and the link that
// each of its rows stands for. The first of the routes, up to single, are those of single
// paths. Their own limits come first, so that they are the bottleneck in a tie.
func (n *network) newPacking(routes []*route, single int) (p packing, links []int32) {
	total := 0
	for _, r := range routes {
		total += len(r.loads) + 1 // with room for an own limit, or one that the caller adds
	}
	all := make([]load, total)
	p.columns = make([][]load, len(routes))
	for i, r := range routes {
		size := len(r.loads) + 1
		p.columns[i], all = all[:0:size], all[size:]
		if i < single && r.own.Known() {
			p.columns[i] = append(p.columns[i], load{int32(len(links)), 1})
			links, p.capacities = append(links, ownRow), append(p.capacities, float64(r.own.Value))
		}
	}
	owned := len(links)
	for i, r := range routes {
		for _, l := range r.loads {
			if n.rowOf[l.row] == 0 {
				links, p.capacities = append(links, l.row), append(p.capacities, n.capacities[l.row])
				n.rowOf[l.row] = int32(len(links))
			}
			p.columns[i] = append(p.columns[i], load{n.rowOf[l.row] - 1, l.weight})
		}
	}
	for _, link := range links[owned:] {
		n.rowOf[link] = 0
	}
	return p, links
}
