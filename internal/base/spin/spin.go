// Package spin is how the back ends wait when they are asked to poll.
package spin

import "runtime"

// Go's scheduler costs more to enter than the system's, since it may wake a thread.
const turnsPerGosched = 16

// A Loop counts the turns of one spell of polling. The zero value is ready.
type Loop struct{ turns int }

// Yield lets other processes run, and now and then other goroutines: the peer
// may be waiting for this very processor.
func (l *Loop) Yield() {
	yieldThread()
	if l.turns++; l.turns%turnsPerGosched == 0 {
		runtime.Gosched()
	}
}
