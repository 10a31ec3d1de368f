//go:build linux && (amd64 || arm64) && (cgo || rdmadevice)

package rdmacore

import (
	"os"

	"golang.org/x/sys/unix"
)

// A reader is a goroutine that waits on a descriptor in Go's poller.
type reader struct {
	file *os.File
	done chan struct{}
}

// startReader takes ownership of fd, which must be non-blocking. It calls drain
// whenever there may be something to read, and onError if the descriptor reports
// an error.
func startReader(fd int, drain, onError func()) *reader {
	r := &reader{file: os.NewFile(uintptr(fd), "rdma events"), done: make(chan struct{})}
	go func() {
		defer close(r.done)
		raw, err := r.file.SyscallConn()
		if err == nil {
			_ = raw.Read(func(uintptr) bool {
				drain()
				return false
			})
		}
		// Setting a deadline fails only if stop has closed the file.
		if err := r.file.SetReadDeadline(noDeadline); err == nil {
			onError()
		}
	}()
	return r
}

// startReaderOnDup is startReader for a descriptor that the library still owns.
func startReaderOnDup(fd int32, drain, onError func()) (*reader, error) {
	if err := unix.SetNonblock(int(fd), true); err != nil {
		return nil, os.NewSyscallError("fcntl", err)
	}
	dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("fcntl", err)
	}
	return startReader(dup, drain, onError), nil
}

// stop returns once neither function will be called again. r may be nil.
func (r *reader) stop() {
	if r != nil {
		_ = r.file.Close()
		<-r.done
	}
}
