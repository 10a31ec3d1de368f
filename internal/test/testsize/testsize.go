// Package testsize sizes the costliest tests for go test -short, which CI passes where
// the processor is emulated.
package testsize

import "testing"

// Count returns n, or a tenth of it under -short. It is for seeds, repeats or bytes.
func Count(n int) int {
	if testing.Short() {
		return max(n/10, 1)
	}
	return n
}
