package simulated

import (
	"flag"
	"testing"

	"go.uber.org/goleak"

	"github.com/rdmaconn/rdmaconn/internal/test/testsize"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var scaleFactor = flag.Int("scale", 1, "multiply the numbers of seeds and phases by this")

// scale returns how many seeds or phases to run in place of n.
func scale(n int) int { return testsize.FewerIfSlow(n) * *scaleFactor }
