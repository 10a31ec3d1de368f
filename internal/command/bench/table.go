package bench

import (
	"fmt"
	"io"
	"slices"
	"text/tabwriter"
	"time"
)

// WriteTables prints comparisons for people.
func WriteTables(w io.Writer, comparisons []Comparison) error {
	table := tabwriter.NewWriter(w, 0, 0, 3, ' ', 0)
	for _, c := range comparisons {
		title, baseline := c.Name, c.Results[0].Name
		if c.Size > 0 {
			title += ", " + SizeName(c.Size)
		}
		timed := slices.ContainsFunc(c.Results, func(r Result) bool { return r.Latency != nil })
		if timed {
			fmt.Fprintf(table, "\n%s\tmean\tp50\tp90\tp99\tp99.9\tspread\tcores\ttime ÷ %s\n", title, baseline)
		} else {
			fmt.Fprintf(table, "\n%s\tGB/s\tops/s\tspread\tcores\trate ÷ %s\n", title, baseline)
		}
		for _, r := range c.Results {
			ratio := r.Speed
			if l := r.Latency; timed {
				mean := time.Duration(float64(time.Second) / r.OperationsPerSecond)
				if ratio = 1 / ratio; l == nil {
					fmt.Fprintf(table, "  %s\t%s\t\t\t\t", r.Name, micros(mean))
				} else {
					fmt.Fprintf(table, "  %s\t%s\t%s\t%s\t%s\t%s", r.Name, micros(mean), micros(l.P50), micros(l.P90), micros(l.P99), micros(l.P999))
				}
			} else {
				fmt.Fprintf(table, "  %s\t%.3f\t%.0f", r.Name, r.BytesPerSecond/1e9, r.OperationsPerSecond)
			}
			fmt.Fprintf(table, "\t%.0f%%\t%.1f\t%.2f\n", 100*r.Spread, r.Cores, ratio)
		}
	}
	return table.Flush()
}

func micros(d time.Duration) string {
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
