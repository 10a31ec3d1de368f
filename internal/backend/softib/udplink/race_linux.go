//go:build race

package udplink

import "sync/atomic"

var raceCounter atomic.Uint32

// raceSync tells the race detector that sending a packet comes before
// receiving it, as package syscall does for the calls that it wraps.
func raceSync() { raceCounter.Add(1) }
