//go:build lab

package conntest

import "go.uber.org/goleak"

// Behind a cut, a closed iWARP socket rightly lingers for up to its failure timeout.
// The tests on loopback check that it goes.
func init() {
	expectedGoroutines = append(expectedGoroutines,
		goleak.IgnoreAnyFunction("github.com/rdmaconn/rdmaconn/internal/backend/softiwarp.(*qp).linger"))
}
