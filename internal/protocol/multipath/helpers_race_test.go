//go:build race

package multipath_test

// The race detector makes each seed ten times as slow.
const defaultSeeds = 100
