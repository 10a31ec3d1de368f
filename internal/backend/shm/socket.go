package shm

import (
	"context"
	"os"
	"syscall"
	"time"
)

// A socket is a Unix socket of type SOCK_SEQPACKET, on Go's poller. It is an os.File, because
// a net.Conn allocates an error each time that it is woken.
type socket struct {
	file *os.File
	raw  syscall.RawConn
	fd   int
}

// newSocket takes over fd, which must not block.
func newSocket(fd int) *socket {
	file := os.NewFile(uintptr(fd), "shm")
	raw, _ := file.SyscallConn() // it fails only for a nil file
	return &socket{file: file, raw: raw, fd: fd}
}

func (s *socket) close() { _ = s.file.Close() } // nothing is buffered

// await calls try, and again each time that the socket becomes readable, until try returns
// true or wake is called. Setting a deadline fails only if the file is closed, which ends
// the wait too.
func (s *socket) await(try func(uintptr) bool) (woken bool) {
	if s.raw.Read(try) == nil {
		return false
	}
	_ = s.file.SetReadDeadline(time.Time{})
	return true
}

// wake ends the await in progress, or else the next one.
func (s *socket) wake() { _ = s.file.SetReadDeadline(time.Unix(1, 0)) }

// retry calls try until it returns anything but EAGAIN, or ctx ends.
func (s *socket) retry(ctx context.Context, try func() error) (err error) {
	stop := context.AfterFunc(ctx, s.wake)
	woken := s.await(func(uintptr) bool {
		err = try()
		return err != syscall.EAGAIN
	})
	if !stop() && woken {
		return ctx.Err()
	}
	if woken {
		return os.ErrClosed
	}
	return err
}
