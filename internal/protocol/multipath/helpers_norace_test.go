//go:build !race

package multipath_test

const defaultSeeds = 1000
