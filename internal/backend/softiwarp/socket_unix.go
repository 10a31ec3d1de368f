//go:build linux || darwin

package softiwarp

import (
	"cmp"
	"io"
	"net"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A directSocket makes its system calls in the calling goroutine. It is an
// os.File because a net.Conn allocates an error each time that it is woken.
type directSocket struct {
	*os.File
	tcpState
	fd int
	// flags go with every write.
	flags int

	// writeAll's state, kept here to spare it an allocation.
	pending  [1][]byte
	err      error
	tryWrite func(uintptr) bool
}

// newSocket takes over c, unless it fails.
func newSocket(c *net.TCPConn, raw syscall.RawConn) (socket, error) {
	s := new(directSocket)
	err := withFD(raw, func(fd uintptr) (err error) {
		s.fd, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0)
		return os.NewSyscallError("fcntl", err)
	})
	if err != nil {
		return nil, err
	}
	s.File = os.NewFile(uintptr(s.fd), "tcp")
	if s.raw, err = s.SyscallConn(); err != nil {
		s.Close()
		return nil, err
	}
	c.Close()
	return s, nil
}

func (s *directSocket) readNow(first, rest []byte) (int, error) {
	for {
		switch n, err := readv(s.fd, first, rest); {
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
	for {
		switch n, err := writev(s.fd, bufs, s.flags); err {
		case nil:
			return n, nil
		case unix.EAGAIN:
			return 0, nil
		case unix.EINTR:
		default:
			return 0, err
		}
	}
}

func (s *directSocket) writeAll(b []byte) (int, error) {
	if s.tryWrite == nil {
		s.tryWrite = s.writePending
	}
	s.pending[0] = b
	err := s.raw.Write(s.tryWrite)
	n := len(b) - len(s.pending[0])
	s.pending[0] = nil
	return n, cmp.Or(err, s.err)
}

func (s *directSocket) writePending(uintptr) (done bool) {
	for len(s.pending[0]) > 0 {
		var n int
		if n, s.err = s.writeNow(s.pending[:]); n == 0 {
			return s.err != nil
		}
		s.pending[0] = s.pending[0][n:]
	}
	return true
}

func (s *directSocket) keepRecords() int {
	s.flags = endOfRecord
	return s.oddSegment()
}

// Setting a deadline fails only once the file is closed, which wakes it too.

func (s *directSocket) await(try func(uintptr) bool) {
	if s.raw.Read(try) != nil {
		_ = s.SetReadDeadline(time.Time{})
	}
}

func (s *directSocket) wake() { _ = s.SetReadDeadline(time.Unix(1, 0)) }

func (s *directSocket) CloseWrite() error { return unix.Shutdown(s.fd, unix.SHUT_WR) }

func (s *directSocket) resetOnClose() {
	_ = unix.SetsockoptLinger(s.fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
}
