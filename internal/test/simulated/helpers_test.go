package simulated

import (
	"flag"
	"runtime/debug"
	"slices"
	"testing"

	"go.uber.org/goleak"

	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var scaleFactor = flag.Int("scale", 1, "multiply the numbers of seeds and phases by this")

// scale returns how many seeds or phases to run in place of n.
func scale(n int) int { return fewerIfSlow(n) * *scaleFactor }

// fewerIfSlow returns n, or a part of it under -short and under the race detector, which is slow.
func fewerIfSlow(n int) int {
	info, _ := debug.ReadBuildInfo()
	if slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		return max(n/8, 1)
	}
	return testsize.Count(n)
}
