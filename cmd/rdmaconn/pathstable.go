package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// numbersWidth is the width at which a row's path numbers go on to the next line.
const numbersWidth = 14

// A rowKey holds what the paths of one row have in common. They may differ in their LIDs,
// their flow labels and their latencies. A chosen path has a row to itself.
type rowKey struct {
	source, to, via           string
	mtu, bandwidth, reachable string
	latency                   qos.Source
	chosen                    int
}

// table returns the rows of paths, under a heading for each local end.
func (d *decision) table() string {
	var groups numbersByKey[rowKey]
	var sources []string
	for i := range d.verdicts {
		key := d.rowKeyOf(i + 1)
		groups.add(key, i+1)
		if !slices.Contains(sources, key.source) {
			sources = append(sources, key.source)
		}
	}
	rows := [][]string{{" ", "PATHS", "TO", "VIA", "MTU", "BANDWIDTH", "LATENCY", "REACHABLE"}}
	headings := make(map[int]string) // by the index of the row that they go before
	for _, source := range sources {
		headings[len(rows)] = source
		for _, key := range groups.keys {
			if key.source == source {
				rows = append(rows, d.rowsOf(key, groups.numbers[key])...)
			}
		}
	}
	var b strings.Builder
	for i, line := range slices.Collect(strings.Lines(table(withoutEmptyColumns(rows)))) {
		if heading, ok := headings[i]; ok {
			b.WriteString(oneLine(heading) + "\n")
		}
		b.WriteString(strings.TrimRight(line, " \n") + "\n")
	}
	return b.String() + "* is chosen. Figures are (m)easured, (r)eported or (c)onfigured.\n"
}

func (d *decision) rowKeyOf(number int) rowKey {
	p := d.path(number)
	from, to := endsOf(p)
	source := fmt.Sprintf("From %s over %s", from, verbs.Name(p.Provider))
	if p.Device != "" {
		source += fmt.Sprintf(", on %s:%d", p.Device, p.Port)
	}
	if p.NUMANode.Known() {
		source += fmt.Sprint(", NUMA node ", p.NUMANode)
	}
	reachable := "no"
	if p.Reachable.Value {
		reachable = "yes"
	}
	key := rowKey{
		source: source, to: to, via: via(p),
		mtu:       withSource(fmt.Sprint(p.MTU.Value), p.MTU.Source),
		bandwidth: withSource(p.Bandwidth.Value.String(), p.Bandwidth.Source),
		reachable: withSource(reachable, p.Reachable.Source),
		latency:   p.Latency.Source,
	}
	if d.isChosen(number) {
		key.chosen = number
	}
	return key
}

// rowsOf returns a group's row, and after it any that its numbers run on to.
func (d *decision) rowsOf(key rowKey, numbers []int) [][]string {
	paths := convertAll(numbers, d.path)
	mark := ""
	if key.chosen != 0 {
		mark = "*"
	}
	via := cmp.Or(strings.TrimSpace(variants(paths)+" "+key.via), absent)
	lines := wrap(ranges(numbers), numbersWidth)
	rows := [][]string{
		{mark, lines[0], key.to, via, key.mtu, key.bandwidth, withSource(latencies(paths), key.latency), key.reachable},
	}
	for _, line := range lines[1:] {
		row := make([]string, len(rows[0]))
		row[1] = line
		rows = append(rows, row)
	}
	return rows
}

// variants returns the LIDs or the flow labels in which paths differ, as in "lid 4-7>8-11".
// LIDs are given as the span from the lowest to the highest.
func variants(paths []*provider.Path) string {
	first := paths[0]
	switch {
	case first.InfiniBand != nil:
		sources := convertAll(paths, func(p *provider.Path) uint16 { return p.InfiniBand.SourceLID })
		destinations := convertAll(paths, func(p *provider.Path) uint16 { return p.InfiniBand.DestinationLID })
		return fmt.Sprintf("lid %s>%s", span(sources), span(destinations))
	case len(paths) > 1:
		return fmt.Sprint(len(paths), " flows")
	case first.FlowLabel != 0:
		return fmt.Sprintf("flow %#x", first.FlowLabel)
	}
	return ""
}

// latencies returns the span of the paths' latencies, to three digits.
func latencies(paths []*provider.Path) string {
	return span(convertAll(paths, func(p *provider.Path) time.Duration {
		unit := time.Duration(1)
		for p.Latency.Value/unit >= 1000 {
			unit *= 10
		}
		return p.Latency.Value.Round(unit)
	}))
}

// span returns the lowest and the highest of values, as in "4-7", or their one value.
func span[T cmp.Ordered](values []T) string {
	low, high := slices.Min(values), slices.Max(values)
	if low == high {
		return fmt.Sprint(low)
	}
	return fmt.Sprintf("%v-%v", low, high)
}

// withSource adds the first letter of a figure's source to its value, as in "4096 (r)".
func withSource(value string, source qos.Source) string {
	if source == qos.Unknown {
		return absent
	}
	return fmt.Sprintf("%s (%.1s)", value, source)
}

// via returns the details that set a path apart from others between the same addresses,
// except its LIDs and its flow label.
func via(p *provider.Path) string {
	var parts []string
	if ib := p.InfiniBand; ib != nil && ib.ServiceLevel != 0 {
		parts = append(parts, fmt.Sprint("sl ", ib.ServiceLevel))
	}
	if e := p.Ethernet; e != nil && e.VLAN != 0 {
		parts = append(parts, fmt.Sprint("vlan ", e.VLAN))
	}
	if e := p.Ethernet; e != nil && e.Gateway.IsValid() {
		parts = append(parts, e.Gateway.String())
	}
	return strings.Join(parts, " ")
}
