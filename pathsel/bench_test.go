package pathsel_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// BenchmarkSelect chooses among 4,096 paths that have 12 components each.
func BenchmarkSelect(b *testing.B) {
	// Only the two worst paths are disjoint, so that every pair is looked at.
	lastPair := fatTree(1, 64)
	for i := range lastPair[:len(lastPair)-2] {
		lastPair[i].Components = append(lastPair[i].Components[2:], part(qos.Fabric, qos.Switch, "x"), part(qos.Fabric, qos.Switch, "y"))
	}
	lastPair[len(lastPair)-2] = rail("a", "b", time.Second, qos.Gbps, part(qos.Fabric, qos.Switch, "x"))
	lastPair[len(lastPair)-1] = rail("a", "b", time.Second, qos.Gbps, part(qos.Fabric, qos.Switch, "y"))
	for _, c := range []struct {
		name, need string
		paths      []provider.Path
	}{
		{"disjoint", "survive=switch,port", fatTree(2, 32)},
		{"last-pair", "survive=switch", lastPair},
		{"most-disjoint", "prefer-survive=switch", fatTree(1, 64)},
		{"most-disjoint-last-pair", "prefer-survive=switch", lastPair},
	} {
		b.Run(c.name, func(b *testing.B) {
			need := parse(b, c.need)
			require.Len(b, c.paths, 4096)
			b.ReportAllocs()
			for b.Loop() {
				if chosen, err := pathsel.Select(c.paths, need); len(chosen) != 2 {
					b.Fatal(chosen, err)
				}
			}
		})
	}
}
