// Package rawconn gives a stream that has no socket a syscall.RawConn.
//
// Connection pools, such as those of go-redis and MySQL's driver, test an idle connection
// by reading its descriptor without blocking. For the length of one callback, this package
// lends them one end of a Unix socket pair that is in the same state as the stream. What
// the callback takes from that socket counts as read from the stream, and what it puts in
// is written to the stream.
//
// rawconn.go has the methods, and lend_unix.go and lend_other.go have the sockets.
//
// A stream with nothing to read is the common case. All such streams lend the same empty
// socket, so that the check needs no new descriptor. It stays open for the life of the
// process, and a mutex guards its creation. The package starts no goroutines.
package rawconn

import (
	"errors"
	"fmt"
	"io"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
)

// ErrNoSocket is the error of Control.
var ErrNoSocket = fmt.Errorf("%w: the connection has no socket of its own", errors.ErrUnsupported)

// A Stream is a byte stream. Package stream documents its methods.
type Stream interface {
	io.Writer
	Peek(atLeast int, f stream.PeekFunc) error
}

// A Conn implements syscall.RawConn. It returns bare errors.
type Conn struct{ Stream Stream }

// Control fails. Options that were set on a lent socket would do nothing, and a copy of
// its descriptor would not carry the stream.
func (Conn) Control(func(fd uintptr)) error { return ErrNoSocket }

// Read calls f until it returns true, and waits for more input in between. If the stream
// has failed and has no data left, Read returns the failure, which a lent socket could
// show only as an orderly end.
func (c Conn) Read(f func(fd uintptr) (done bool)) error {
	r := reader{callback: f}
	for !r.done && r.err == nil {
		if err := c.Stream.Peek(r.atLeast, r.show); err != nil {
			return err
		}
	}
	return r.err
}

// A reader is the state of one call of Read.
type reader struct {
	callback func(fd uintptr) bool
	atLeast  int  // how many unread bytes to wait for
	repeated bool // the callback has been called before
	done     bool
	err      error
}

// show is a stream.PeekFunc that calls the callback once.
func (r *reader) show(data []byte, end error) (consumed int) {
	if len(data) == 0 && end != nil && end != io.EOF {
		r.err = end
		return 0
	}
	consumed, r.err = lendReadable(data, end == io.EOF, func(fd uintptr) { r.done = r.callback(fd) })
	switch {
	case r.done || r.err != nil:
	case consumed > 0 || !r.repeated:
		// A callback may return false at first without looking, just to wait for input.
		r.atLeast = 1
	case end != nil:
		r.err = end // it waits for more than will ever come
	case len(data) == stream.MaxPeek:
		r.err = io.ErrNoProgress // it waits for more than can be shown
	default:
		r.atLeast = len(data) + 1
	}
	r.repeated = true
	return consumed
}

// Write calls f until it returns true. After each call it writes to the stream what f
// has written, and waits as the stream's Write does.
func (c Conn) Write(f func(fd uintptr) (done bool)) error {
	// An empty write fails if the stream is closed or its deadline has passed.
	if _, err := c.Stream.Write(nil); err != nil {
		return err
	}
	for repeated := false; ; repeated = true {
		var done bool
		n, err := lendWritable(c.Stream, func(fd uintptr) { done = f(fd) })
		switch {
		case done || err != nil:
			return err
		case n == 0 && repeated:
			return io.ErrNoProgress // the socket had room, so waiting would not help
		}
	}
}
