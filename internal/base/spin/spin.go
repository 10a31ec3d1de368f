// Package spin yields the processor between the polls of a busy-wait loop.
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
