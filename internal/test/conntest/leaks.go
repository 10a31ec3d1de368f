package conntest

import (
	"testing"

	"go.uber.org/goleak"
)

var expectedGoroutines []goleak.Option

// Main runs a package's tests, and fails if they leave a goroutine behind.
func Main(m *testing.M) { goleak.VerifyTestMain(m, expectedGoroutines...) }
