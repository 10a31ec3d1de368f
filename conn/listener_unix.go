//go:build unix

package conn

import (
	"cmp"
	"os"

	"golang.org/x/sys/unix"
)

// keepNonblocking replaces a file from package net, and closes it. That file's Fd, which
// net.FileListener and os/exec call, would make the shared socket block. A listener that is
// still running could then be stuck in accept, and its Close with it.
func keepNonblocking(file *os.File, err error) (*os.File, error) {
	if err != nil {
		return nil, err
	}
	defer file.Close()
	raw, err := file.SyscallConn()
	if err != nil {
		return nil, err
	}
	var duplicate int
	var dupErr error
	err = raw.Control(func(fd uintptr) { duplicate, dupErr = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err := cmp.Or(err, os.NewSyscallError("fcntl", dupErr)); err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(duplicate), file.Name()), nil
}
