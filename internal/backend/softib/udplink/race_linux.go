//go:build race

package udplink

import "sync/atomic"

var crossings atomic.Uint32

// synchronize tells the race detector that sending a packet comes before
// receiving it, as package syscall does for the calls that it wraps.
func synchronize() { crossings.Add(1) }
