//go:build linux || darwin

package softiwarp

import (
	"cmp"
	"io"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A pollable is a socket that Go's poller watches.
type pollable interface {
	io.ReadWriteCloser
	SetDeadline(time.Time) error
	SetReadDeadline(time.Time) error
}

// A directSocket makes its system calls in the calling goroutine. It is normally an
// os.File, because a net.Conn allocates an error each time that it is woken.
type directSocket struct {
	pollable
	tcpState
	fd int
	// recordsStopped is atomic because the background writer reads it without a lock.
	recordsStopped atomic.Bool
	muted          bool

	// These fields are writeSome's state. They are here so that it does not allocate.
	pending  [1][]byte
	n        int
	err      error
	tryWrite func(uintptr) bool
}

// newSocket returns a socket that takes over c. If it fails, c stays open.
func newSocket(c *net.TCPConn, raw syscall.RawConn) (socket, error) {
	s := &directSocket{pollable: c, tcpState: tcpState{raw}}
	var duplicate int
	var dupErr error
	err := raw.Control(func(fd uintptr) {
		s.fd = int(fd)
		duplicate, dupErr = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0)
	})
	if err != nil {
		return nil, err
	}
	if dupErr != nil {
		// No descriptor is free. The peer may think itself connected by now, so c serves.
		return s, nil //nolint:nilerr // as above
	}
	file := os.NewFile(uintptr(duplicate), "tcp")
	s.raw, err = file.SyscallConn()
	if err != nil {
		file.Close()
		return nil, err
	}
	s.pollable, s.fd = file, duplicate
	c.Close()
	return s, nil
}

func (s *directSocket) readNow(first, rest []byte) (int, error) {
	for {
		n, err := readv(s.fd, first, rest)
		switch {
		case err == nil && n == 0:
			return 0, io.EOF
		case err == nil:
			return n, nil
		case err == unix.EAGAIN:
			return 0, nil
		case err != unix.EINTR:
			return 0, err
		}
	}
}

func (s *directSocket) writeNow(bufs [][]byte) (int, error) {
	flags := 0
	if s.hasRecords() {
		flags = endOfRecord
	}
	for {
		n, err := writev(s.fd, bufs, flags)
		switch err {
		case nil:
			return n, nil
		case unix.EAGAIN:
			return 0, nil
		case unix.EINTR: // try again
		default:
			return 0, err
		}
	}
}

func (s *directSocket) writeSome(b []byte) (int, error) {
	if s.tryWrite == nil {
		s.tryWrite = s.writePending
	}
	s.pending[0], s.n, s.err = b, 0, nil
	err := s.raw.Write(s.tryWrite)
	s.pending[0] = nil
	return s.n, cmp.Or(err, s.err)
}

// writePending writes s.pending. It returns false if it has to wait for the socket.
func (s *directSocket) writePending(uintptr) (done bool) {
	s.n, s.err = s.writeNow(s.pending[:])
	return s.n > 0 || s.err != nil
}

func (s *directSocket) hasRecords() bool { return endOfRecord != 0 && !s.recordsStopped.Load() }

func (s *directSocket) stopRecords() { s.recordsStopped.Store(true) }

func (s *directSocket) segmenting() segmenting { return segmentingOf(uintptr(s.fd)) }

func (s *directSocket) mute() {
	if !s.muted {
		s.muted = true
		s.setWakeThreshold(largePayload)
	}
}

// wake ends await by setting a deadline in the past, which await then clears.
// Setting a deadline fails only if the file is closed, which ends await too.

func (s *directSocket) await(try func(uintptr) bool) {
	if s.muted {
		s.muted = false
		s.setWakeThreshold(1)
	}
	if err := s.raw.Read(try); err != nil {
		_ = s.SetReadDeadline(time.Time{})
	}
}

func (s *directSocket) wake() { _ = s.SetReadDeadline(time.Unix(1, 0)) }

func (s *directSocket) CloseWrite() error { return unix.Shutdown(s.fd, unix.SHUT_WR) }

func (s *directSocket) resetOnClose() {
	_ = unix.SetsockoptLinger(s.fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
}
