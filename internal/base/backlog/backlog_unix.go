//go:build unix

package backlog

import (
	"errors"
	"net"

	"golang.org/x/sys/unix"
)

// HasQueued reports whether a connection is waiting for l to accept it.
func HasQueued(l *net.TCPListener) bool {
	raw, err := l.SyscallConn()
	if err != nil {
		return false
	}
	ready := 0
	// Control fails only if l is closed, and then nothing is waiting.
	_ = raw.Control(func(fd uintptr) {
		for {
			ready, err = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			if !errors.Is(err, unix.EINTR) {
				return
			}
		}
	})
	return ready > 0
}
