package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// text returns the report for a person: a table of the paths, and then the reasons.
func (d *decision) text() string {
	var b strings.Builder
	var domains, notes, reasons numbersByKey[string]
	rows := [][]string{{"", "PATH", "PROVIDER", "DEVICE", "FROM", "TO", "VIA", "MTU", "BANDWIDTH", "LATENCY", "REACHABLE"}}
	for i, v := range d.verdicts {
		n, mark := i+1, "*"
		if !slices.Contains(d.chosen, n) {
			mark = ""
			reasons.add(whyNot(v), n)
		}
		rows = append(rows, append([]string{mark, fmt.Sprint(n)}, cellsOf(v.Path)...))
		for _, c := range v.Path.Components {
			domains.add(c.String(), n)
		}
		for _, note := range v.Path.Notes {
			notes.add(note, n)
		}
	}
	b.WriteString(table(rows) + "Figures are (m)easured, (r)eported or (c)onfigured.\n")
	section := func(title string, t numbersByKey[string]) {
		if len(t.keys) > 0 {
			fmt.Fprintf(&b, "\n%s:\n", title)
		}
		for _, text := range t.keys {
			fmt.Fprintf(&b, "  %s: %s\n", ranges(t.numbers[text]), oneLine(text))
		}
	}
	section("Depend on", domains)
	section("Notes", notes)
	section("Not chosen", reasons)
	if len(d.chosen) > 0 {
		fmt.Fprintf(&b, "\nChosen: %s (requirements: %v)\n", ranges(slices.Sorted(slices.Values(d.chosen))), d.need)
		if len(d.sharedByChosen) > 0 {
			fmt.Fprintf(&b, "Single points of failure: %s\n", joinStrings(d.sharedByChosen, ", "))
		}
	}
	return b.String()
}

func whyNot(v pathsel.Verdict) string {
	if len(v.Misses) == 0 {
		return "acceptable, but not needed"
	}
	return joinStrings(v.Misses, "; ")
}

func cellsOf(p provider.Path) []string {
	device, from := absent, absent
	if p.Device != "" {
		device = fmt.Sprintf("%s:%d", p.Device, p.Port)
	}
	if p.Local.IsValid() {
		from = p.Local.String()
	}
	reachable := "no"
	if p.Reachable.Value {
		reachable = "yes"
	}
	return []string{
		verbs.Name(p.Provider), device, from, p.Remote.String(), via(p),
		withSource(fmt.Sprint(p.MTU.Value), p.MTU.Source),
		withSource(p.Bandwidth.Value.String(), p.Bandwidth.Source),
		withSource(p.Latency.Value.String(), p.Latency.Source),
		withSource(reachable, p.Reachable.Source),
	}
}

// withSource adds the first letter of a figure's source to its value, as in "4096 (r)".
func withSource(value string, source qos.Source) string {
	if source == qos.Unknown {
		return absent
	}
	return fmt.Sprintf("%s (%.1s)", value, source)
}

// via returns the details that distinguish a path from others between the same addresses.
func via(p provider.Path) string {
	var parts []string
	if ib := p.InfiniBand; ib != nil {
		parts = append(parts, fmt.Sprintf("lid %d>%d sl %d", ib.SourceLID, ib.DestinationLID, ib.ServiceLevel))
	}
	if e := p.Ethernet; e != nil && e.VLAN != 0 {
		parts = append(parts, fmt.Sprint("vlan ", e.VLAN))
	}
	if e := p.Ethernet; e != nil && e.Gateway.IsValid() {
		parts = append(parts, e.Gateway.String())
	}
	if p.FlowLabel != 0 {
		parts = append(parts, fmt.Sprintf("flow %#x", p.FlowLabel))
	}
	if len(parts) == 0 {
		return absent
	}
	return strings.Join(parts, " ")
}
