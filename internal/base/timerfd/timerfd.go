// Package timerfd has a timer for the paths where Go's own cost too much.
//
// While one of Go's timers is a few milliseconds from due, every wait in the
// poller has a timeout that the kernel must program into the hardware and take
// out again, which on a virtual machine costs a third of a round trip. This one
// is programmed once, and keeps time below a millisecond. It knows nothing of
// testing/synctest.
package timerfd

import (
	"os"
	"syscall"
)

// A Timer expires once for each Reset.
type Timer struct {
	fd   int
	file *os.File
	raw  syscall.RawConn
	// expired is bound once, to spare Wait an allocation.
	expired func(fd uintptr) bool
}

// Wait reports true when t expires, and false once it is stopped. One goroutine
// at a time may wait.
func (t *Timer) Wait() bool { return t.raw.Read(t.expired) == nil }

// Stop frees t for good.
func (t *Timer) Stop() bool { return t.file.Close() == nil }
