package main

import (
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"
	"unicode/utf8"
)

const (
	// absent fills a cell that has no value.
	absent = "-"
	// lineWidth is the column at which sentences wrap.
	lineWidth = 100
)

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

// withoutEmptyColumns drops the columns that are absent in every row but the first, which
// holds the headings.
func withoutEmptyColumns(rows [][]string) [][]string {
	for column := len(rows[0]) - 1; column >= 0; column-- {
		hasValue := func(row []string) bool { return row[column] != absent && row[column] != "" }
		if rows[1][column] != absent || slices.ContainsFunc(rows[1:], hasValue) {
			continue
		}
		for i := range rows {
			rows[i] = slices.Delete(rows[i], column, column+1)
		}
	}
	return rows
}

// wrap breaks text at its spaces into lines of up to width characters, or of one word.
func wrap(text string, width int) []string {
	var lines []string
	for word := range strings.SplitSeq(text, " ") {
		last := len(lines) - 1
		if last >= 0 && utf8.RuneCountInString(lines[last]+word) < width {
			lines[last] += " " + word
		} else {
			lines = append(lines, word)
		}
	}
	return lines
}

// sortedSet returns numbers in ascending order, each once.
func sortedSet(numbers []int) []int { return slices.Compact(slices.Sorted(slices.Values(numbers))) }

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
