package conn

import (
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/protocol/rawconn"
)

// SyscallConn implements [syscall.Conn], through which the pools of go-redis and MySQL's
// driver learn that an idle connection has ended. It never fails.
//
// A plain connection gives its socket. A stream over RDMA has none, so on Unix the
// result's Read and Write lend their callback a Unix socket that stands for the stream,
// and is valid only during the call. It has up to 64 KiB of what has arrived, and then the
// end if the peer has closed. What the callback reads or writes there is read from or
// written to the stream. Read returns the error of a stream that has failed. Control fails
// with [errors.ErrUnsupported], as do Read and Write on other systems.
func (c *Conn) SyscallConn() (syscall.RawConn, error) { return rawConn{c}, nil }

// A rawConn wraps the errors of a transport's syscall.RawConn. It also keeps package os
// from splicing straight from a plain connection's socket, past what has been buffered.
type rawConn struct{ c *Conn }

func (r rawConn) inner() syscall.RawConn {
	if r.c.plain != nil {
		return r.c.plain.RawConn()
	}
	return rawconn.Conn{Stream: r.c.transport}
}

func (r rawConn) Control(f func(fd uintptr)) error {
	return r.c.opError("raw-control", r.inner().Control(f))
}

func (r rawConn) Read(f func(fd uintptr) (done bool)) error {
	return r.c.opError("raw-read", r.inner().Read(f))
}

func (r rawConn) Write(f func(fd uintptr) (done bool)) error {
	return r.c.opError("raw-write", r.inner().Write(f))
}
