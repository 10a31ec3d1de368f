package timerfd

import (
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// New returns a timer that is not set, or nil if the system cannot make one.
func New() *Timer {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	if err != nil {
		return nil
	}
	t := &Timer{fd: fd, file: os.NewFile(uintptr(fd), "timer"), expired: expired}
	t.raw, _ = t.file.SyscallConn() // it fails only for a nil file
	return t
}

// expired uses a raw system call. An ordinary one would wake the scheduler's
// monitor thread, which then runs often for a while.
func expired(fd uintptr) bool {
	var count uint64
	_, _, errno := unix.RawSyscall(unix.SYS_READ, fd, uintptr(unsafe.Pointer(&count)), unsafe.Sizeof(count))
	return errno == 0
}

// Reset has t expire after d, and reports whether it will.
func (t *Timer) Reset(d time.Duration) bool {
	spec := unix.ItimerSpec{Value: unix.NsecToTimespec(int64(max(d, 1)))}
	_, _, errno := unix.RawSyscall6(unix.SYS_TIMERFD_SETTIME, uintptr(t.fd), 0, uintptr(unsafe.Pointer(&spec)), 0, 0, 0)
	return errno == 0
}
