//go:build unix

package rawconn

import (
	"cmp"
	"io"
	"os"
	"sync"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A socket is a descriptor that never blocks. Go's poller does not know of it.
type socket int

// Read returns io.EOF once the socket holds nothing more.
func (s socket) Read(b []byte) (int, error) {
	n, err := syscall.Read(int(s), b)
	switch {
	case n > 0:
		return n, nil
	case err == nil || err == syscall.EAGAIN:
		return 0, io.EOF
	}
	return 0, os.NewSyscallError("read", err)
}

func (s socket) shutdownWrite() error {
	return os.NewSyscallError("shutdown", syscall.Shutdown(int(s), syscall.SHUT_WR))
}

// A pair is two connected sockets, of which a callback gets one.
type pair struct{ lent, kept socket }

func newPair() (pair, error) {
	// The lock keeps a new process from inheriting the descriptors.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	fds, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err != nil {
		return pair{}, verbs.ExplainShortage(os.NewSyscallError("socketpair", err))
	}
	p := pair{lent: socket(fds[0]), kept: socket(fds[1])}
	for _, fd := range fds {
		syscall.CloseOnExec(fd)
		err = cmp.Or(err, syscall.SetNonblock(fd, true))
	}
	if err != nil {
		p.close()
		return pair{}, os.NewSyscallError("fcntl", err)
	}
	return p, nil
}

// newReadOnlyPair returns a pair whose lent socket refuses writes, which would be lost.
func newReadOnlyPair() (pair, error) {
	p, err := newPair()
	if err != nil {
		return pair{}, err
	}
	if err := p.lent.shutdownWrite(); err != nil {
		p.close()
		return pair{}, err
	}
	return p, nil
}

func (p pair) close() {
	_ = syscall.Close(int(p.lent))
	_ = syscall.Close(int(p.kept))
}

// empty holds the pair that never has anything to read.
var empty struct {
	sync.Mutex
	pair
	open bool
}

func emptySocket() (s socket, err error) {
	empty.Lock()
	defer empty.Unlock()
	if !empty.open {
		empty.pair, err = newReadOnlyPair()
		empty.open = err == nil
	}
	return empty.lent, err
}

// lendReadable calls f with a socket that holds data, and then its end if ended is set.
// It returns how many bytes f took, and overwrites data.
func lendReadable(data []byte, ended bool, f func(fd uintptr)) (consumed int, err error) {
	if len(data) == 0 && !ended {
		s, err := emptySocket()
		if err == nil {
			f(uintptr(s))
		}
		return 0, err
	}
	p, err := newReadOnlyPair()
	if err != nil {
		return 0, err
	}
	defer p.close()
	// The socket may have room for only a part.
	held, err := syscall.Write(int(p.kept), data)
	if err != nil {
		return 0, os.NewSyscallError("write", err)
	}
	if ended && held == len(data) {
		if err := p.kept.shutdownWrite(); err != nil {
			return 0, err
		}
	}
	f(uintptr(p.lent))
	left, err := io.ReadFull(p.lent, data[:held])
	if err == io.EOF || err == io.ErrUnexpectedEOF {
		err = nil
	}
	return held - left, err
}

// lendWritable calls f with a socket that has room, and copies what f wrote to w.
func lendWritable(w io.Writer, f func(fd uintptr)) (int64, error) {
	p, err := newPair()
	if err != nil {
		return 0, err
	}
	defer p.close()
	f(uintptr(p.lent))
	buf := bufpool.Get(stream.MaxPeek)
	defer buf.Release()
	return io.CopyBuffer(w, p.kept, buf.Bytes)
}
