//go:build !race

package shm

func orderForRaceDetector() {}
