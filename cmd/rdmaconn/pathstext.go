package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A textReport is the report for a person, while it is written.
type textReport struct {
	*decision
	out   strings.Builder
	names map[uint64]string
	// shorten drops the GUID from the name of a switch whose description is unique.
	shorten *strings.Replacer
}

// text returns a table of the paths, then the details and the reasons, and then the choice.
func (d *decision) text() string {
	r := textReport{decision: d, names: d.switchNames()}
	short := make(map[string]string)
	for id, name := range r.names {
		short[fmt.Sprintf("%s (%s)", name, guid(id))] = name
	}
	r.shorten = newReplacer(short)

	var limits, notes, reasons numbersByKey[string]
	for i, v := range d.verdicts {
		n := i + 1
		if v.Path.Bandwidth.Known() && !isUnreachable(v.Path) {
			limits.add(describeLimit(&v.Path), n)
		}
		for _, note := range v.Path.Notes {
			notes.add(note, n)
		}
		if !d.isChosen(n) {
			reasons.add(whyNot(v), n)
		}
	}
	r.out.WriteString(d.table())
	r.section("Limited by", limits)
	r.section("Routes there, with each switch's [port out]", r.routes(false))
	r.section("Routes back", r.routes(true))
	r.section("Depend on", r.dependencies())
	r.section("Notes", notes)
	r.section("Not chosen", reasons)
	r.remedies()
	if len(d.chosen) > 0 {
		r.choice()
	}
	return r.out.String()
}

func (r *textReport) line(indent, format string, args ...any) {
	text := oneLine(r.shorten.Replace(fmt.Sprintf(format, args...)))
	r.out.WriteString(indent + strings.Join(wrap(text, lineWidth-len(indent)-4), "\n    "+indent) + "\n")
}

func (r *textReport) section(title string, t numbersByKey[string]) {
	if len(t.keys) > 0 {
		fmt.Fprintf(&r.out, "\n%s:\n", title)
	}
	for _, text := range t.keys {
		r.line("  ", "%s: %s", ranges(t.numbers[text]), text)
	}
}

// describeLimit says what sets p's bandwidth.
func describeLimit(p *provider.Path) string {
	slowest, all := slowestLinks(p)
	var text string
	switch {
	case len(slowest) == 0:
		text = fmt.Sprintf("something unknown; the figure is %v", p.Bandwidth.Source)
	case limitedBy(p) == nil:
		text = fmt.Sprintf("something unknown; the figure is %v, and the slowest link has %v",
			p.Bandwidth.Source, slowest[0].Rate.Value)
	case all && len(slowest) > 2:
		text = fmt.Sprintf("all links alike, at %v", slowest[0].Rate.Value)
	default:
		text = describeLinks(slowest)
	}
	if p.MiddleUnseen {
		text += "; the links between the hosts cannot be seen"
	}
	return text
}

// describeLinks returns text such as `local port "eth0" and remote port "eth1" at 25Gbps`.
func describeLinks(links []provider.Limit) string {
	var parts []string
	for i, l := range links {
		text := l.Component.String()
		switch l.Component.Kind {
		case "":
			text = "a path's own rate"
		case qos.Device:
			text = "the PCIe link of " + text
		}
		if l.Rate.Known() && (i == len(links)-1 || links[i+1].Rate != l.Rate) {
			text += fmt.Sprint(" at ", l.Rate.Value)
		}
		parts = append(parts, text)
	}
	return strings.Join(parts, " and ")
}

// routes returns the paths that take each route in one direction. The LID that packets are sent
// to picks the route, so it is given too.
func (r *textReport) routes(back bool) numbersByKey[string] {
	type route struct{ from, to, switches string }
	var paths numbersByKey[route]
	lids := make(map[route][]int)
	for i := range r.verdicts {
		p := r.path(i + 1)
		if !hasRoutes(p) {
			continue
		}
		hops, lid := p.InfiniBand.Forward, p.InfiniBand.DestinationLID
		if back {
			hops, lid = p.InfiniBand.Return, p.InfiniBand.SourceLID
		}
		names := convertAll(hops, func(h provider.Hop) string { return fmt.Sprintf("%s[%d]", r.names[h.GUID], h.Out) })
		key := route{switches: cmp.Or(strings.Join(names, " > "), "no switch")}
		key.from, key.to = endsOf(p)
		paths.add(key, i+1)
		lids[key] = append(lids[key], int(lid))
	}
	var lines numbersByKey[string]
	for _, key := range paths.keys {
		text := fmt.Sprintf("%s > lid %s", key.switches, strings.ReplaceAll(ranges(sortedSet(lids[key])), " ", ""))
		for _, n := range paths.numbers[key] {
			lines.add(text, n)
		}
	}
	return lines
}

// dependencies returns the paths that depend on each component that no route shows. Components
// that have the same paths share a line.
func (r *textReport) dependencies() numbersByKey[string] {
	var users numbersByKey[string]
	for i, v := range r.verdicts {
		for _, c := range v.Path.Components {
			if !isOnRoute(&v.Path, c) && !repeatsPort(&v.Path, c) {
				users.add(c.String(), i+1)
			}
		}
	}
	var samePaths numbersByKey[string] // its numbers are indexes into users.keys
	for i, component := range users.keys {
		samePaths.add(ranges(users.numbers[component]), i)
	}
	var lines numbersByKey[string]
	for _, key := range samePaths.keys {
		components := convertAll(samePaths.numbers[key], func(i int) string { return users.keys[i] })
		text := strings.Join(components, ", ")
		for _, n := range users.numbers[components[0]] {
			lines.add(text, n)
		}
	}
	return lines
}

func whyNot(v pathsel.Verdict) string {
	if len(v.Misses) == 0 {
		return "acceptable, but not needed"
	}
	return joinStrings(v.Misses, "; ")
}

// remedies writes the commands for each host. They are not wrapped, so that they can be pasted.
func (r *textReport) remedies() {
	for _, host := range []struct {
		side qos.Side
		name string
	}{{qos.Local, "this host"}, {qos.Remote, "the peer"}} {
		var commands numbersByKey[string]
		var paths []int
		for i, v := range r.verdicts {
			for _, remedy := range v.Path.Remedies {
				if remedy.Side == host.side {
					commands.add(remedy.Command, i+1)
					paths = append(paths, i+1)
				}
			}
		}
		if len(paths) > 0 {
			r.out.WriteString("\n")
			r.line("", "To keep paths %s to their own ports, run as root on %s:", ranges(sortedSet(paths)), host.name)
		}
		for _, command := range commands.keys {
			fmt.Fprintf(&r.out, "  %s\n", oneLine(command))
		}
	}
}

// choice writes the chosen paths, what they can carry, and what they all depend on.
func (r *textReport) choice() {
	r.out.WriteString("\n")
	r.line("", "Chosen: %s (requirements: %v)", ranges(sortedSet(r.chosen)), r.need)
	switch {
	case !r.capacity.Bandwidth.Known():
		r.line("", "Bandwidth: unknown")
	case len(r.chosen) == 1:
		r.line("", "Bandwidth: %v, limited by %s", r.capacity.Bandwidth, describeLimit(r.path(r.chosen[0])))
	default:
		r.line("", "Bandwidth together: %v, limited by %s", r.capacity.Bandwidth, describeLinks(r.capacity.Bottlenecks))
		if after := r.afterFailure; after.Lost != (qos.Component{}) {
			r.line("", "After the worst failure, that of %v: %v", after.Lost, after.Bandwidth)
		}
		if r.capacity.SharingUnseen {
			r.line("", "Sharing could not be seen: if these paths meet on an unknown link, they have less.")
		}
	}
	repeats := func(c qos.Component) bool { return repeatsPort(r.path(r.chosen[0]), c) }
	if shared := slices.DeleteFunc(slices.Clone(r.sharedByChosen), repeats); len(shared) > 0 {
		r.line("", "Single points of failure: %s", joinStrings(shared, ", "))
	}
}
