// Package timerfd provides a timer for the hot paths, where Go's timers cost too much.
//
// While one of Go's timers is due within a few milliseconds, every wait in the
// poller has a timeout that the kernel must program into the hardware and cancel
// again. On a virtual machine that costs a third of a round trip. A timerfd is
// programmed once, and is accurate to less than a millisecond. It does not follow
// the virtual clock of testing/synctest.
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
	// expired is stored here so that Wait does not allocate a function value.
	expired func(fd uintptr) bool
}

// Wait reports true when t expires, and false once it is stopped. One goroutine
// at a time may wait.
func (t *Timer) Wait() bool { return t.raw.Read(t.expired) == nil }

// Stop frees t, which cannot be used again.
func (t *Timer) Stop() bool { return t.file.Close() == nil }
