package conntest

import (
	"fmt"
	"os"
	"testing"
	"time"

	"go.uber.org/goleak"
)

// Main runs a package's tests, and fails if they leave a goroutine behind. It waits
// longer than goleak does, because a closed iWARP socket whose peer was cut off
// lingers for up to its failure timeout.
func Main(m *testing.M) {
	if status := m.Run(); status != 0 {
		os.Exit(status)
	}
	deadline := time.Now().Add(waitLimit)
	err := goleak.Find()
	for err != nil && time.Now().Before(deadline) {
		err = goleak.Find()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "FAIL: the tests left goroutines behind:", err)
		os.Exit(1)
	}
}
