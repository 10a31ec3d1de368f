package shm

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// These calls never block, so they bypass Go's scheduler. Telling it of a call can wake its monitor
// thread, which costs more than the call does.

var bell = []byte{1}

// ring wakes the peer. If that fails, the peer has gone, or is not reading its bells.
func (s *socket) ring() {
	_, _, _ = unix.RawSyscall6(unix.SYS_SENDTO,
		uintptr(s.fd), uintptr(unsafe.Pointer(&bell[0])), uintptr(len(bell)), unix.MSG_NOSIGNAL, 0, 0)
}

// hungUp reports whether the peer's end has closed.
func (s *socket) hungUp() bool {
	fds := unix.PollFd{Fd: int32(s.fd), Events: unix.POLLRDHUP}
	var noWait unix.Timespec
	for {
		_, _, errno := unix.RawSyscall6(unix.SYS_PPOLL,
			uintptr(unsafe.Pointer(&fds)), 1, uintptr(unsafe.Pointer(&noWait)), 0, 0, 0)
		if errno != unix.EINTR {
			return fds.Revents != 0
		}
	}
}

// discardBells empties the socket, if the peer has rung no more often than it was asked to. The call
// may drop a descriptor, which can block, so the scheduler is told of it.
func (s *socket) discardBells() {
	var messages [2 * parksPerDiscard]struct {
		header unix.Msghdr
		length uint32
	}
	// An emulated kernel may leave a message in place if there is no room for any of it.
	var b byte
	room := unix.Iovec{Base: &b, Len: 1}
	for i := range messages {
		messages[i].header.Iov, messages[i].header.Iovlen = &room, 1
	}
	_, _, _ = unix.Syscall6(unix.SYS_RECVMMSG,
		uintptr(s.fd), uintptr(unsafe.Pointer(&messages)), uintptr(len(messages)), unix.MSG_DONTWAIT, 0, 0)
}
