//go:build race

package shm

import "sync/atomic"

var raceOrder atomic.Uint32

// orderForRaceDetector shows the race detector that what a sender did comes before what its
// receiver does, as package syscall does for sockets. It does not see into shared memory.
func orderForRaceDetector() { raceOrder.Add(1) }
