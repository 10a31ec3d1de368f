// Package spin serves busy-wait loops. A [Loop] yields the processor between polls, and an
// [Adaptive] decides whether spinning is worth it.
package spin

import "runtime"

// Go's scheduler costs more to enter than the system's, because it may wake a
// thread, so it is entered less often.
const yieldsPerGosched = 16

// A Loop is one busy-wait loop. The zero value is ready.
type Loop struct{ yields int }

// Yield lets other processes run, and now and then other goroutines. The peer may
// be waiting for this very processor.
func (l *Loop) Yield() {
	yieldThread()
	l.yields++
	if l.yields%yieldsPerGosched == 0 {
		runtime.Gosched()
	}
}
