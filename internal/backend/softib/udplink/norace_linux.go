//go:build !race

package udplink

// raceSync is needed only by the race detector.
func raceSync() {}
