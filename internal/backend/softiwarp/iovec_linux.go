//go:build !race

package softiwarp

import (
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The system calls in this file never block, so the short ones bypass Go's
// scheduler. They are socket calls, which skip the kernel's file layer that read
// and write pass through.

// longCall is the size from which a write takes so long that the scheduler should
// be told of it.
const longCall = 128 << 10

// result converts what a raw system call returns.
func result(n, _ uintptr, errno unix.Errno) (int, error) {
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}

func iovec(b []byte) unix.Iovec {
	v := unix.Iovec{Base: unsafe.SliceData(b)}
	v.SetLen(len(b))
	return v
}

func readv(fd int, first, rest []byte) (int, error) {
	if len(first) == 0 {
		return result(unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(fd),
			uintptr(unsafe.Pointer(&rest[0])), uintptr(len(rest)), 0, 0, 0))
	}
	iov := [...]unix.Iovec{iovec(first), iovec(rest)}
	msg := unix.Msghdr{Iov: &iov[0], Iovlen: 2}
	return result(unix.RawSyscall(unix.SYS_RECVMSG, uintptr(fd), uintptr(unsafe.Pointer(&msg)), 0))
}

func writev(fd int, bufs [][]byte, flags int) (int, error) {
	flags |= unix.MSG_NOSIGNAL
	if b := bufs[0]; len(bufs) == 1 && len(b) < longCall {
		return result(unix.RawSyscall6(unix.SYS_SENDTO, uintptr(fd),
			uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)), uintptr(flags), 0, 0))
	}
	return sendmsg(fd, bufs, uintptr(flags))
}

// iovecs keeps these arrays off the stack, which would stay twice as large in each goroutine
// that has written.
var iovecs = sync.Pool{New: func() any { return new([batchPieces]unix.Iovec) }}

func sendmsg(fd int, bufs [][]byte, flags uintptr) (int, error) {
	iov := iovecs.Get().(*[batchPieces]unix.Iovec)
	defer iovecs.Put(iov)
	defer clear(iov[:len(bufs)])
	size := 0
	for i, b := range bufs {
		iov[i] = iovec(b)
		size += len(b)
	}
	msg := unix.Msghdr{Iov: &iov[0]}
	msg.SetIovlen(len(bufs))
	if size < longCall {
		return result(unix.RawSyscall(unix.SYS_SENDMSG, uintptr(fd), uintptr(unsafe.Pointer(&msg)), flags))
	}
	return result(unix.Syscall(unix.SYS_SENDMSG, uintptr(fd), uintptr(unsafe.Pointer(&msg)), flags))
}
