package shm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// errUnsupported is why shared memory cannot be used on this system, or nil.
var errUnsupported error

// newSegment returns new memory, and the descriptor that the caller must send and close.
func newSegment() (m segment, fd int, err error) {
	fd, err = unix.MemfdCreate("rdmaconn", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, -1, os.NewSyscallError("memfd_create", err)
	}
	err = os.NewSyscallError("ftruncate", unix.Ftruncate(fd, segmentSize))
	if err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
		err = os.NewSyscallError("fcntl", err)
	}
	if err == nil {
		m, err = mapSegment(fd)
	}
	if err != nil {
		closeFD(fd)
	}
	return m, fd, err
}

// checkSegment refuses a peer's descriptor if touching its memory could ever fault. That
// would happen past the end of a file that has shrunk, and in a hole among huge pages.
func checkSegment(fd int) error {
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || seals&unix.F_SEAL_SHRINK == 0 {
		return violation("memory that is not sealed against shrinking")
	}
	var fs unix.Statfs_t
	var stat unix.Stat_t
	if unix.Fstatfs(fd, &fs) != nil || fs.Type != unix.TMPFS_MAGIC {
		return violation("memory that is not made of ordinary pages")
	}
	if unix.Fstat(fd, &stat) != nil || stat.Size != segmentSize {
		return violation("%d bytes of memory in place of %d", stat.Size, segmentSize)
	}
	return nil
}

func mapSegment(fd int) (segment, error) {
	m, err := unix.Mmap(fd, 0, segmentSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err == unix.ENOMEM {
		return nil, fmt.Errorf("mmap: %w; see the sysctl vm.max_map_count", err)
	}
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	// A child that C code forks would otherwise keep the connection's pages.
	if err := unix.Madvise(m, unix.MADV_DONTFORK); err != nil {
		segment(m).unmap()
		return nil, os.NewSyscallError("madvise", err)
	}
	return m, nil
}

func (m segment) unmap() { _ = unix.Munmap(m) } // it fails only for what was not mapped

// discardPages frees the memory of b at both ends. If it fails, the memory is only kept.
func discardPages(b []byte) { _ = unix.Madvise(b, unix.MADV_REMOVE) }

func closeFD(fd int) { _ = unix.Close(fd) }

// openSocket makes a socket, and has use bind or connect it to name.
func openSocket(op, name string, use func(int, unix.Sockaddr) error) (*socket, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, verbs.ExplainShortage(os.NewSyscallError("socket", err))
	}
	if err := use(fd, &unix.SockaddrUnix{Name: name}); err != nil {
		closeFD(fd)
		return nil, os.NewSyscallError(op, err)
	}
	return newSocket(fd), nil
}

// listenSocket listens on a path, or on an abstract name if that begins with @.
func listenSocket(name string) (*socket, error) {
	return openSocket("bind", name, func(fd int, addr unix.Sockaddr) error {
		if err := unix.Bind(fd, addr); err != nil {
			return err
		}
		return unix.Listen(fd, maxCallers)
	})
}

// dialSocket does not block: a Unix socket connects at once or not at all.
func dialSocket(name string) (*socket, error) {
	return openSocket("connect", name, func(fd int, addr unix.Sockaddr) error {
		refuseDescriptors(fd)
		return unix.Connect(fd, addr)
	})
}

// refuseDescriptors keeps the peer from sending any more descriptors to the socket fd. Even
// dropping one can block for as long as its sender likes. Linux has the option since 6.16.
func refuseDescriptors(fd int) { _ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PASSRIGHTS, 0) }

// withSocketFile calls use with a name for the socket at path. The other end may be able to
// put a link there, so it makes sure that the name leads to no file elsewhere.
func withSocketFile(path string, use func(name string) error) error {
	fd, err := unix.Open(path, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return verbs.ExplainShortage(&os.PathError{Op: "open", Path: path, Err: err})
	}
	defer closeFD(fd)
	var stat unix.Stat_t
	if unix.Fstat(fd, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFSOCK || stat.Nlink != 1 {
		return fmt.Errorf("%s has been replaced", path)
	}
	return use("/proc/self/fd/" + strconv.Itoa(fd))
}

// descriptorLimit returns how many descriptors the process may have.
func descriptorLimit() uint64 {
	limit := unix.Rlimit{Cur: unix.RLIM_INFINITY}
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // a sandbox may forbid it
	return limit.Cur
}

// fileID returns what names a file in every mount namespace of the host.
func fileID(info os.FileInfo) string {
	stat := info.Sys().(*syscall.Stat_t)
	return fmt.Sprintf("%x.%x", stat.Dev, stat.Ino)
}

func (s *socket) accept(ctx context.Context) (*socket, error) {
	var fd int
	err := s.retry(ctx, func() (err error) {
		fd, _, err = unix.Accept4(s.fd, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
		return err
	})
	if err != nil {
		return nil, verbs.ExplainShortage(err)
	}
	return newSocket(fd), nil
}

// send sends one message of the handshake, with fd unless that is negative. The socket is
// empty, so it does not block.
func (s *socket) send(message []byte, fd int) error {
	var rights []byte
	if fd >= 0 {
		rights = unix.UnixRights(fd)
	}
	return os.NewSyscallError("sendmsg", unix.Sendmsg(s.fd, message, rights, nil, unix.MSG_NOSIGNAL))
}

// receive waits for one message of the handshake. fd is negative if it has no descriptor.
func (s *socket) receive(ctx context.Context) (message []byte, fd int, err error) {
	message, rights := make([]byte, maxHandshakeLen), make([]byte, unix.CmsgSpace(4))
	var n, rightsLen, flags int
	err = s.retry(ctx, func() (err error) {
		n, rightsLen, flags, _, err = unix.Recvmsg(s.fd, message, rights, unix.MSG_CMSG_CLOEXEC)
		return err
	})
	if err != nil {
		return nil, -1, err
	}
	fds := receivedFDs(rights[:rightsLen])
	switch {
	case n == 0:
		err = io.ErrUnexpectedEOF
	case len(fds) == 0 && flags&unix.MSG_CTRUNC != 0:
		return message[:n], -1, nil // the descriptor did not fit, which the caller explains
	case len(fds) > 1 || flags&(unix.MSG_TRUNC|unix.MSG_CTRUNC) != 0:
		err = violation("a handshake that is too long")
	case len(fds) == 1:
		return message[:n], fds[0], nil
	}
	for _, fd := range fds {
		closeFD(fd)
	}
	return message[:n], -1, err
}

// isQuiet reports whether the peer's end is open, and has sent nothing that is unread.
func (s *socket) isQuiet() bool {
	_, _, err := unix.Recvfrom(s.fd, nil, unix.MSG_PEEK)
	return errors.Is(err, unix.EAGAIN)
}

func receivedFDs(rights []byte) []int {
	messages, err := unix.ParseSocketControlMessage(rights)
	if err != nil || len(messages) == 0 {
		return nil
	}
	fds, _ := unix.ParseUnixRights(&messages[0]) // another kind of message has none
	return fds
}
