//go:build unix

package softiwarp

import (
	"io"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

const canPeek = true

// peek is like Read, but leaves the input in the socket.
func peek(raw syscall.RawConn, b []byte) (n int, err error) {
	waitErr := raw.Read(func(fd uintptr) (done bool) {
		n, err = peekNow(fd, b)
		return err != unix.EAGAIN
	})
	switch {
	case waitErr != nil:
		return 0, waitErr
	case err != nil:
		return 0, os.NewSyscallError("recvfrom", err)
	case n == 0:
		return 0, io.EOF
	}
	return n, nil
}

// hasInput reports whether the socket holds unread bytes. It ignores deadlines.
func hasInput(raw syscall.RawConn) bool {
	var n int
	err := withFD(raw, func(fd uintptr) (err error) {
		n, err = peekNow(fd, make([]byte, 1))
		return err
	})
	return err == nil && n > 0
}

// peekNow does not wait, because package net's sockets are non-blocking.
func peekNow(fd uintptr, b []byte) (int, error) {
	for {
		n, _, err := unix.Recvfrom(int(fd), b, unix.MSG_PEEK)
		if err != unix.EINTR {
			return n, err
		}
	}
}
