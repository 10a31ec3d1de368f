// Package testsize sizes the costliest tests for go test -short, which CI passes where
// the processor is emulated.
package testsize

import (
	"runtime/debug"
	"slices"
	"testing"
)

// Count returns n, or a tenth of it under -short. It is for seeds, repeats or bytes.
func Count(n int) int {
	if testing.Short() {
		return max(n/10, 1)
	}
	return n
}

// FewerIfSlow returns n, or a part of it under -short and under the race detector, which is slow.
func FewerIfSlow(n int) int {
	if Race() {
		return max(n/8, 1)
	}
	return Count(n)
}

// Race reports whether the race detector is on.
func Race() bool {
	info, _ := debug.ReadBuildInfo()
	return slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}
