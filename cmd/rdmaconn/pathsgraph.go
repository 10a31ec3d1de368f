package main

import (
	"cmp"
	"slices"

	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A graph is the part of the network that the paths cross. It has each cable once, however
// many paths use it and in whichever direction, so its size follows the network's.
type graph struct {
	*decision
	names map[uint64]string
	// working holds the numbers of the paths that may be reachable.
	working []int
	nodes   numbersByKey[graphNode]
	edges   numbersByKey[graphEdge]
	// sides holds the host that each node belongs to, or Fabric.
	sides map[graphNode]qos.Side
	// lids holds the LIDs of each address.
	lids   map[graphNode][]uint16
	cables map[graphEdge]*cable
	// parallel counts the cables between two nodes.
	parallel map[[2]graphNode]int
	// slowest and fastest are the extremes of the cables' known rates.
	slowest, fastest qos.Rate
}

// A graphNode is a component's identity, a switch on a route or, if it has no Kind, an address.
type graphNode struct {
	qos.Component
	guid uint64
}

// routedSwitch is the Kind of a node that is known by its GUID. No label can have it.
const routedSwitch qos.Domains = "routed switch"

// A graphEdge points from this host towards the peer.
type graphEdge struct {
	kind     edgeKind
	from, to graphPort
}

// A graphPort is a node and, at the end of a cable, the number of a switch's port.
type graphPort struct {
	node graphNode
	port int
}

type edgeKind int

const (
	cabled     edgeKind = iota // one cable
	unseen                     // a whole route that is not known
	dependency                 // to something that is not on a known route
)

// A cable holds what is known of a cabled edge.
type cable struct {
	rate qos.Rate
	// there and back are the chosen paths that cross it on the way to the peer, and from it.
	there, back []int
}

func newGraph(d *decision) *graph {
	g := &graph{
		decision: d, names: d.switchNames(), sides: map[graphNode]qos.Side{}, lids: map[graphNode][]uint16{},
		cables: map[graphEdge]*cable{}, parallel: map[[2]graphNode]int{},
	}
	for i := range d.verdicts {
		g.addPath(i + 1)
	}
	for e, c := range g.cables {
		g.parallel[[2]graphNode{e.from.node, e.to.node}]++
		if c.rate > 0 {
			g.slowest, g.fastest = min(cmp.Or(g.slowest, c.rate), c.rate), max(g.fastest, c.rate)
		}
	}
	return g
}

// addNode notes that a path uses n. A node that is met on two sides is drawn between the hosts.
func (g *graph) addNode(n graphNode, side qos.Side, number int) graphPort {
	if known, seen := g.sides[n]; seen && known != side {
		side = qos.Fabric
	}
	g.sides[n] = side
	g.nodes.add(n, number)
	return graphPort{node: n}
}

func (g *graph) addPath(number int) {
	p := g.path(number)
	if !isUnreachable(*p) {
		g.working = append(g.working, number)
	}
	from, to := endsOf(p)
	local := g.addNode(graphNode{Component: qos.Component{Side: qos.Local, Name: from}}, qos.Local, number)
	remote := g.addNode(graphNode{Component: qos.Component{Side: qos.Remote, Name: to}}, qos.Remote, number)
	if ib := p.InfiniBand; ib != nil {
		g.lids[local.node] = append(g.lids[local.node], ib.SourceLID)
		g.lids[remote.node] = append(g.lids[remote.node], ib.DestinationLID)
	}
	if hasRoutes(p) {
		g.addRoute(number, local, remote, false)
		g.addRoute(number, remote, local, true)
	} else {
		g.edges.add(graphEdge{unseen, local, remote}, number)
	}
	for _, c := range p.Components {
		if isOnRoute(p, c) || repeatsPort(p, c) {
			continue
		}
		n := g.addNode(graphNode{Component: c.Identity()}, c.Side, number)
		switch c.Side {
		case qos.Local:
			g.edges.add(graphEdge{dependency, n, local}, number)
		case qos.Remote:
			g.edges.add(graphEdge{dependency, remote, n}, number)
		default:
			g.edges.add(graphEdge{dependency, local, n}, number)
			g.edges.add(graphEdge{dependency, n, remote}, number)
		}
	}
}

// addRoute adds the switches and cables of one direction of a path.
func (g *graph) addRoute(number int, from, to graphPort, back bool) {
	p := g.path(number)
	hops := p.InfiniBand.Forward
	if back {
		hops = p.InfiniBand.Return
	}
	rate := portRate(p, from.node.Side)
	for _, hop := range hops {
		n := g.addNode(graphNode{qos.Component{Kind: routedSwitch}, hop.GUID}, qos.Fabric, number).node
		g.addCable(number, from, graphPort{n, hop.In}, rate, back)
		from, rate = graphPort{n, hop.Out}, hop.Rate
	}
	g.addCable(number, from, to, rate, back)
}

// addCable notes that a path's packets go from one port to another.
func (g *graph) addCable(number int, from, to graphPort, rate qos.Rate, back bool) {
	e, reverse := graphEdge{cabled, from, to}, graphEdge{cabled, to, from}
	if back {
		e, reverse = reverse, e
	}
	if g.cables[reverse] != nil {
		e = reverse
	}
	if g.cables[e] == nil {
		g.cables[e] = new(cable)
	}
	c := g.cables[e]
	c.rate = cmp.Or(c.rate, rate)
	g.edges.add(e, number)
	switch {
	case !g.isChosen(number):
	case back:
		c.back = append(c.back, number)
	default:
		c.there = append(c.there, number)
	}
}

// portRate returns the speed of p's port on one side, or zero.
func portRate(p *provider.Path, side qos.Side) qos.Rate {
	i := slices.IndexFunc(p.Limits, func(l provider.Limit) bool {
		return l.Component.Kind == qos.Port && l.Component.Side == side && l.Rate.Known()
	})
	if i < 0 {
		return 0
	}
	return p.Limits[i].Rate.Value
}
