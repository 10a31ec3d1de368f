package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A graphNode is a component or, if it has no Kind, an address.
type graphNode = qos.Component

type graphEdge struct {
	from, to graphNode
	style    string
}

// The styles of edges: the forward route, the return route, and a dependency that is not
// on a known route.
const (
	edgeForward = "style=solid"
	edgeReturn  = "style=dashed dir=back"
	edgeDepends = "style=dotted dir=none"
)

const legend = `Solid: the way there. Dashed: the way back. Dotted: depends on. Numbers are paths.\n` +
	`Blue: chosen. Grey: unreachable. Red: every path depends on it. Orange: all the chosen paths do.`

// graph returns the paths in Graphviz's language.
func (d *decision) graph() string {
	var edges numbersByKey[graphEdge]
	for i, v := range d.verdicts {
		for _, e := range edgesOf(v.Path) {
			edges.add(e, i+1)
		}
	}
	var b strings.Builder
	fmt.Fprintf(&b, "digraph paths {\n\trankdir=LR\n\tlabel=\"Paths to %s\\n%s\"\n", dotText(d.address), legend)
	ids := make(map[graphNode]int)
	id := func(n graphNode) int {
		if ids[n] == 0 {
			ids[n] = len(ids) + 1
			fmt.Fprintf(&b, "\tn%d [%s]\n", ids[n], d.nodeAttributes(n))
		}
		return ids[n]
	}
	for _, e := range edges.keys {
		from, to := id(e.from), id(e.to)
		fmt.Fprintf(&b, "\tn%d -> n%d [%s]\n", from, to, d.edgeAttributes(e, edges.numbers[e]))
	}
	return b.String() + "}\n"
}

func (d *decision) nodeAttributes(n graphNode) string {
	if n.Kind == "" {
		return fmt.Sprintf(`label="%s"`, dotText(n.Name))
	}
	attributes := fmt.Sprintf(`label="%s\n%s" shape=box`, dotText(string(n.Kind)), dotText(n.Name))
	isNode := func(c qos.Component) bool { return c.Identity() == n }
	switch {
	case slices.ContainsFunc(d.sharedByAll, isNode):
		attributes += " style=filled fillcolor=tomato"
	case slices.ContainsFunc(d.sharedByChosen, isNode):
		attributes += " style=filled fillcolor=orange"
	}
	return attributes
}

func (d *decision) edgeAttributes(e graphEdge, paths []int) string {
	if e.style == edgeDepends {
		return e.style
	}
	isChosen := func(n int) bool { return slices.Contains(d.chosen, n) }
	mayWork := func(n int) bool { return !isUnreachable(d.verdicts[n-1].Path) }
	attributes := fmt.Sprintf(`%s label="%s"`, e.style, ranges(paths))
	switch {
	case slices.ContainsFunc(paths, isChosen):
		attributes += " color=blue penwidth=2"
	case !slices.ContainsFunc(paths, mayWork):
		attributes += " color=grey fontcolor=grey"
	}
	return attributes
}

// edgesOf returns p's edges, all of which point from this host towards the peer.
func edgesOf(p provider.Path) (edges []graphEdge) {
	local := graphNode{Side: qos.Local, Name: "no source"}
	remote := graphNode{Side: qos.Remote, Name: p.Remote.String()}
	if p.Local.IsValid() {
		local.Name = p.Local.String()
	}
	drawn := make(map[graphNode]bool)
	route := func(hops []provider.Hop, style string) {
		from := local
		for _, hop := range hops {
			to := switchOf(p, hop)
			edges = append(edges, graphEdge{from, to, style})
			drawn[to] = true
			from = to
		}
		edges = append(edges, graphEdge{from, remote, style})
	}
	if ib := p.InfiniBand; ib != nil && ib.Forward != nil && ib.Return != nil {
		back := slices.Clone(ib.Return)
		slices.Reverse(back)
		route(ib.Forward, edgeForward)
		route(back, edgeReturn)
	} else {
		route(nil, edgeForward)
	}
	for _, c := range p.Components {
		switch n := c.Identity(); {
		case drawn[n], c.Kind == qos.Cable && c.Side == qos.Fabric:
		case c.Side == qos.Local:
			edges = append(edges, graphEdge{n, local, edgeDepends})
		case c.Side == qos.Remote:
			edges = append(edges, graphEdge{remote, n, edgeDepends})
		default:
			edges = append(edges, graphEdge{local, n, edgeDepends}, graphEdge{n, remote, edgeDepends})
		}
	}
	return edges
}

// switchOf returns the component of p that corresponds to hop.
func switchOf(p provider.Path, hop provider.Hop) graphNode {
	for _, c := range p.Components {
		if c.Kind == qos.Switch && strings.Contains(c.Name, guid(hop)) {
			return c.Identity()
		}
	}
	return graphNode{Kind: qos.Switch, Name: hop.Name}.Identity()
}

// dotText escapes s for a quoted label, in which Graphviz also interprets HTML entities.
func dotText(s string) string {
	return strings.NewReplacer(`\`, `\\`, `"`, `\"`, "&", "&amp;").Replace(oneLine(s))
}
