package conformance

import (
	"fmt"
	"runtime"
	"runtime/debug"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

// testNoAllocation checks that steady posting and polling allocates nothing. A
// count for the whole process would include the test's and the runtime's own
// allocations, so it records the stack of each one and judges each stack.
func testNoAllocation(t *testing.T, s Setup) {
	const rounds = 300
	// A queue may reach a new depth and double. That happens a few times, however
	// many rounds there are.
	const oneOffLimit = 8

	_, play := startPingPong(t, s, Config())
	if raceEnabled { // the detector allocates, and empties pools
		play(rounds)
		return
	}
	// Pools, and the runtime's records of blocked goroutines, are cached for each
	// processor. One that takes what another returns allocates until that cache is full.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	defer debug.SetGCPercent(debug.SetGCPercent(-1)) // a collection would empty the pools
	defer func(rate int) { runtime.MemProfileRate = rate }(runtime.MemProfileRate)

	runtime.MemProfileRate = 0
	before := allocationsByStack()
	play(rounds)
	runtime.MemProfileRate = 1
	play(rounds)
	runtime.MemProfileRate = 0

	for stack, count := range allocationsByStack() {
		assert.LessOrEqual(t, count-before[stack], int64(oneOffLimit), "allocations in %d round trips at\n%s", rounds, stack)
	}
}

// allocationsByStack returns how many allocations the memory profile has recorded
// for each stack that passes through this module.
func allocationsByStack() map[string]int64 {
	runtime.GC() // the profile lags until a collection has ended
	var records []runtime.MemProfileRecord
	n, fits := runtime.MemProfile(records, true)
	for !fits {
		records = make([]runtime.MemProfileRecord, 2*n)
		n, fits = runtime.MemProfile(records, true)
	}

	counts := map[string]int64{}
	for _, record := range records[:n] {
		var stack strings.Builder
		frames := runtime.CallersFrames(record.Stack())
		for more := true; more; {
			var frame runtime.Frame
			frame, more = frames.Next()
			fmt.Fprintf(&stack, "%s:%d\n", frame.Function, frame.Line)
		}
		if strings.Contains(stack.String(), "rdmaconn/") {
			counts[stack.String()] += record.AllocObjects
		}
	}
	return counts
}
