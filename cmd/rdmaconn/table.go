package main

import (
	"fmt"
	"strings"
	"text/tabwriter"
)

// absent fills a cell that has no value.
const absent = "-"

// oneLine is printable for text that must stay on one line and in one column.
func oneLine(s string) string {
	return printable(strings.NewReplacer("\n", `\n`, "\t", `\t`).Replace(s))
}

// table lines up rows in columns.
func table(rows [][]string) string {
	var b strings.Builder
	w := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = oneLine(cell)
		}
		fmt.Fprintln(w, strings.Join(cells, "\t"))
	}
	_ = w.Flush() // a Builder does not fail
	return b.String()
}

func joinStrings[T fmt.Stringer](items []T, between string) string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = item.String()
	}
	return strings.Join(texts, between)
}

// ranges prints ascending numbers as ranges, as in "1-4, 7".
func ranges(numbers []int) string {
	var parts []string
	for i := 0; i < len(numbers); i++ {
		first := numbers[i]
		for i+1 < len(numbers) && numbers[i+1] == numbers[i]+1 {
			i++
		}
		if numbers[i] == first {
			parts = append(parts, fmt.Sprint(first))
		} else {
			parts = append(parts, fmt.Sprintf("%d-%d", first, numbers[i]))
		}
	}
	return strings.Join(parts, ", ")
}

// numbersByKey holds a list of path numbers for each key. The keys are in the order in
// which they were first added.
type numbersByKey[K comparable] struct {
	keys    []K
	numbers map[K][]int
}

// add appends number to key's list, once. A key's numbers must be added in ascending order.
func (t *numbersByKey[K]) add(key K, number int) {
	if t.numbers == nil {
		t.numbers = make(map[K][]int)
	}
	known := t.numbers[key]
	if known == nil {
		t.keys = append(t.keys, key)
	}
	if known == nil || known[len(known)-1] != number {
		t.numbers[key] = append(known, number)
	}
}
