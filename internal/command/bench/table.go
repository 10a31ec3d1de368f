package bench

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"
)

// WriteTables prints comparisons for people.
func WriteTables(w io.Writer, comparisons []Comparison) error {
	table := tabwriter.NewWriter(w, 0, 0, 3, ' ', 0)
	for _, c := range comparisons {
		title, baseline := c.Title(), c.Results[0].Name
		timed := slices.ContainsFunc(c.Results, func(r Result) bool { return r.Latency != nil })
		if timed {
			fmt.Fprintf(table, "\n%s\tmean\tp50\tp90\tp99\tp99.9\tspread\tcores\ttime ÷ %s", title, baseline)
		} else {
			fmt.Fprintf(table, "\n%s\tGB/s\tops/s\tspread\tcores\trate ÷ %s", title, baseline)
		}
		fmt.Fprintf(table, "\tcpu/op\tcpu ÷ %s\n", baseline)
		for _, r := range c.Results {
			ratio := r.Speed
			if timed {
				ratio = 1 / r.Speed
				fmt.Fprintf(table, "  %s\t%s", r.Name, latencyCells(r))
			} else {
				fmt.Fprintf(table, "  %s\t%.3f\t%.0f", r.Name, r.BytesPerSecond/1e9, r.OperationsPerSecond)
			}
			fmt.Fprintf(table, "\t%.0f%%\t%.1f\t%s", 100*r.Spread, r.Cores, ratioCell(ratio))
			fmt.Fprintf(table, "\t%s\t%s\n", micros(r.CPU), ratioCell(r.CPURatio))
		}
	}
	return table.Flush()
}

// latencyCells returns the mean and the four percentiles, with tabs between them. The
// percentiles are empty if single operations were not timed.
func latencyCells(r Result) string {
	mean := micros(time.Duration(float64(time.Second) / r.OperationsPerSecond))
	l := r.Latency
	if l == nil {
		return mean + "\t\t\t\t"
	}
	return strings.Join([]string{mean, micros(l.P50), micros(l.P90), micros(l.P99), micros(l.P999)}, "\t")
}

func ratioCell(ratio float64) string {
	if ratio < 0.1 {
		return fmt.Sprintf("%.3f", ratio)
	}
	return fmt.Sprintf("%.2f", ratio)
}

func micros(d time.Duration) string {
	if d < 10*time.Microsecond {
		return fmt.Sprintf("%.2f µs", float64(d)/float64(time.Microsecond))
	}
	return fmt.Sprintf("%.1f µs", float64(d)/float64(time.Microsecond))
}

// SizeName returns a size in the largest binary unit that divides it.
func SizeName(n int) string {
	switch {
	case n > 0 && n%(1<<20) == 0:
		return fmt.Sprintf("%d MiB", n>>20)
	case n > 0 && n%(1<<10) == 0:
		return fmt.Sprintf("%d KiB", n>>10)
	}
	return fmt.Sprintf("%d B", n)
}
