package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/rdmaconn/rdmaconn/qos"
)

const legend = `Solid: a cable, with its speed, and [its ports] if it has a parallel one. ` +
	`Dashed: unseen links. Dotted: depends on.\n` +
	`Thick: chosen path #N; #N> there only, <#N back only. Purple: the slowest cables. Light grey: unreachable.\n` +
	`Red: every path depends on it. Orange: all the chosen paths do.`

// pathColours tell the chosen paths apart where they cross.
var pathColours = []string{"blue", "forestgreen", "darkcyan", "sienna"}

// chosenColour returns the colour of the best chosen path among users, or "".
func (g *graph) chosenColour(users []int) string {
	best := slices.IndexFunc(g.chosen, func(n int) bool { return slices.Contains(users, n) })
	if best < 0 {
		return ""
	}
	return pathColours[best%len(pathColours)]
}

// graph returns the paths in Graphviz's language.
func (d *decision) graph() string {
	g := newGraph(d)
	var b strings.Builder
	fmt.Fprintf(&b, "digraph paths {\n\tlabel=\"\\nPaths to %s\\n%s\"\n", dotText(d.address), legend)
	b.WriteString("\trankdir=LR ranksep=0.7 nodesep=0.35 fontname=Helvetica fontsize=12\n" +
		"\tnode [fontname=Helvetica fontsize=12]\n\tedge [fontname=Helvetica fontsize=11 dir=none]\n")
	ids := make(map[graphNode]int)
	for _, part := range []struct {
		side  qos.Side
		start string
	}{
		{qos.Local, `subgraph cluster_local { label="this host"`},
		{qos.Fabric, "{"},
		{qos.Remote, `subgraph cluster_remote { label="peer"`},
	} {
		fmt.Fprintf(&b, "\t%s\n", part.start)
		for _, n := range g.nodes.keys {
			if g.sides[n] == part.side {
				ids[n] = len(ids) + 1
				fmt.Fprintf(&b, "\t\tn%d [%s]\n", ids[n], g.nodeAttributes(n))
			}
		}
		b.WriteString("\t}\n")
	}
	for _, e := range g.edges.keys {
		fmt.Fprintf(&b, "\tn%d -> n%d [%s]\n", ids[e.from.node], ids[e.to.node], g.edgeAttributes(e))
	}
	return b.String() + "}\n"
}

func (g *graph) nodeAttributes(n graphNode) string {
	users := g.nodes.numbers[n]
	p := g.path(users[0])
	lines := []string{n.Name}
	switch n.Kind {
	case "":
		if lids := g.lids[n]; lids != nil {
			lines = append(lines, "lid "+span(lids))
		}
		return fmt.Sprintf(`label="%s" shape=box style=rounded`, dotLines(lines))
	case routedSwitch:
		lines = wrap(g.names[n.guid], 24)
	default:
		lines = []string{fmt.Sprint(n.Kind, " ", n.Name)}
	}
	switch rate := g.rateOf(n); {
	case rate == 0:
	case n.Kind == qos.Device:
		lines = append(lines, "PCIe "+shortRate(rate))
	default:
		lines = append(lines, shortRate(rate))
	}
	if n.Kind == qos.Device && n.Side == qos.Local && p.NUMANode.Known() {
		lines = append(lines, fmt.Sprint("NUMA node ", p.NUMANode))
	}
	attributes := fmt.Sprintf(`label="%s" shape=box tooltip="paths %s"`, dotLines(lines), ranges(users))
	if colour := g.sharedColour(users); colour != "" {
		attributes += " style=filled fillcolor=" + colour
	}
	return attributes
}

// sharedColour returns the colour of something that the paths in users depend on, or "" if
// it is no single point of failure.
func (g *graph) sharedColour(users []int) string {
	allUse := func(paths []int) bool {
		return len(paths) > 0 && !slices.ContainsFunc(paths, func(n int) bool {
			_, uses := slices.BinarySearch(users, n)
			return !uses
		})
	}
	switch {
	case allUse(g.working):
		return "tomato"
	case allUse(g.chosen):
		return "orange"
	}
	return ""
}

func (g *graph) edgeAttributes(e graphEdge) string {
	users := g.edges.numbers[e]
	switch e.kind {
	case dependency:
		return "style=dotted"
	case unseen:
		attributes := fmt.Sprintf(`style=dashed label="%s"`, dotLines(wrap(ranges(users), numbersWidth)))
		if colour := g.chosenColour(users); colour != "" {
			return fmt.Sprintf("%s color=%s fontcolor=%[2]s penwidth=2.5 weight=10", attributes, colour)
		}
		if !slices.ContainsFunc(users, func(n int) bool { return !isUnreachable(*g.path(n)) }) {
			return attributes + " color=grey fontcolor=grey"
		}
		return attributes
	}
	return g.cableAttributes(e, users)
}

func (g *graph) cableAttributes(e graphEdge, users []int) string {
	c := g.cables[e]
	label := shortRate(c.rate)
	if g.parallel[[2]graphNode{e.from.node, e.to.node}] > 1 {
		label += fmt.Sprintf(" [%d:%d]", e.from.port, e.to.port)
	}
	colour, text, width := "grey40", "black", 1.0
	isSlow := c.rate > 0 && c.rate == g.slowest && g.slowest < g.fastest
	if isSlow {
		colour, width = "purple", 1.5
	}
	if chosen := g.chosenColour(users); chosen != "" {
		label += " " + c.marks(g.chosen)
		colour, text, width = chosen, chosen, 3
	}
	if isSlow {
		text = "purple"
	}
	// With one chosen path, all of its cables would be orange.
	if shared := g.sharedColour(users); shared == "tomato" || len(g.chosen) > 1 {
		colour = cmp.Or(shared, colour)
	}
	return fmt.Sprintf(`label="%s" color=%s fontcolor=%s penwidth=%v tooltip="paths %s"`,
		label, colour, text, width, ranges(users))
}

// marks returns the chosen paths that cross c, as in "#1 #18>".
func (c *cable) marks(chosen []int) string {
	var marks []string
	for _, n := range sortedSet(chosen) {
		there, back := slices.Contains(c.there, n), slices.Contains(c.back, n)
		switch {
		case there && back:
			marks = append(marks, fmt.Sprint("#", n))
		case there:
			marks = append(marks, fmt.Sprint("#", n, ">"))
		case back:
			marks = append(marks, fmt.Sprint("<#", n))
		}
	}
	return strings.Join(marks, " ")
}

// rateOf returns the rate of a component, or zero.
func (g *graph) rateOf(n graphNode) qos.Rate {
	for _, number := range g.nodes.numbers[n] {
		for _, l := range g.path(number).Limits {
			if l.Rate.Known() && l.Component.Identity() == n.Component {
				return l.Rate.Value
			}
		}
	}
	return 0
}

// shortRate returns text such as "100G", or "?" for zero.
func shortRate(r qos.Rate) string {
	if r == 0 {
		return "?"
	}
	return strings.TrimSuffix(r.String(), "bps")
}

func dotLines(lines []string) string { return strings.Join(convertAll(lines, dotText), `\n`) }

// dotText escapes s for a quoted label, in which Graphviz also interprets HTML entities.
func dotText(s string) string {
	return strings.NewReplacer(`\`, `\\`, `"`, `\"`, "&", "&amp;").Replace(oneLine(s))
}
