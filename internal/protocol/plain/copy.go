package plain

import (
	"errors"
	"io"
	"io/fs"
	"math"
	"net"
	"os"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
)

// A copy lets package net use splice and sendfile. Their bytes can be counted only when
// the call returns, so the kernel gets a step at a time. A connection's first step comes
// once a read has filled the buffer, which keeps the counts of light traffic exact.
const (
	copyBufferSize = 32 << 10
	stepSize       = 4 << 20
)

// A stepFunc has the kernel copy up to limit bytes. It copies fewer only at the end of the
// input, or with an error.
type stepFunc func(limit int64) (n int64, readErr, writeErr error)

// CopyFrom uses splice from a socket, and sendfile from a file.
func (c *Conn) CopyFrom(r io.Reader) (n int64, readErr, writeErr error) {
	limited, ok := r.(*io.LimitedReader)
	if !ok {
		limited = &io.LimitedReader{R: r, N: math.MaxInt64}
	}
	tcp, isTCP := c.conn.(*net.TCPConn)
	if _, hasDescriptor := limited.R.(syscall.Conn); !isTCP || !hasDescriptor {
		return copyInSteps(c, r, nil, false)
	}
	step := func(limit int64) (n int64, readErr, writeErr error) {
		n, readErr, writeErr = c.sendStep(tcp, limited.R, min(limit, limited.N))
		limited.N -= n
		return n, readErr, writeErr
	}
	_, isFile := limited.R.(interface{ Stat() (fs.FileInfo, error) })
	return copyInSteps(c, limited, step, isFile)
}

// CopyTo uses splice to a TCP connection, a file or another Conn.
func (c *Conn) CopyTo(w io.Writer) (n int64, readErr, writeErr error) {
	return copyInSteps(w, c, c.stepTo(w), false)
}

// stepTo returns nil if the kernel cannot copy from c to w.
func (c *Conn) stepTo(w io.Writer) stepFunc {
	source, ok := c.conn.(*net.TCPConn)
	if !ok {
		return nil
	}
	var send stepFunc
	switch w := w.(type) {
	case *Conn:
		tcp, ok := w.conn.(*net.TCPConn)
		if !ok {
			return nil
		}
		send = func(limit int64) (int64, error, error) { return w.sendStep(tcp, source, limit) }
	case *net.TCPConn:
		send = func(limit int64) (int64, error, error) { return copyToSocket(w, source, limit) }
	case *os.File:
		send = func(limit int64) (int64, error, error) { return copyToFile(w, source, limit) }
	default:
		return nil
	}
	return func(limit int64) (n int64, readErr, writeErr error) {
		n, readErr, writeErr = send(limit)
		c.received.Add(n)
		if readErr == nil && writeErr == nil && n < limit {
			readErr = io.EOF
		}
		return n, unlessEOF(c.readError(readErr)), writeErr
	}
}

// sendStep copies up to limit bytes of r to tcp, which is c's connection.
func (c *Conn) sendStep(tcp *net.TCPConn, r io.Reader, limit int64) (n int64, readErr, writeErr error) {
	if err := c.beginDirectWrite(); err != nil {
		return 0, nil, err
	}
	defer c.endDirectWrite()
	n, readErr, writeErr = copyToSocket(tcp, r, limit)
	c.sent.Add(n)
	return n, readErr, c.translate(writeErr)
}

func copyToSocket(w *net.TCPConn, r io.Reader, limit int64) (n int64, readErr, writeErr error) {
	n, err := w.ReadFrom(&io.LimitedReader{R: r, N: limit})
	if err == nil {
		return n, nil, nil
	}
	// The error does not say which side failed. An empty write does.
	if _, probeErr := w.Write(nil); probeErr != nil {
		return n, nil, err
	}
	return n, bare(err), nil
}

func copyToFile(w *os.File, r *net.TCPConn, limit int64) (n int64, readErr, writeErr error) {
	n, err := w.ReadFrom(&io.LimitedReader{R: r, N: limit})
	if _, lost := lossErrno(err); lost || errors.Is(err, net.ErrClosed) {
		return n, err, nil
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return n, os.ErrDeadlineExceeded, nil
	}
	return n, nil, err
}

// copyInSteps is like io.Copy, but leaves bulk data to step if that is not nil. bulk means
// that the input is known to be such.
func copyInSteps(w io.Writer, r io.Reader, step stepFunc, bulk bool) (total int64, readErr, writeErr error) {
	buf := bufpool.Get(copyBufferSize)
	defer buf.Release()
	for readErr == nil && writeErr == nil {
		var n int64
		if bulk && step != nil && !holdsInput(r) {
			n, readErr, writeErr = step(stepSize)
			if n < stepSize {
				return total + n, readErr, writeErr
			}
		} else {
			n, readErr, writeErr = copyOnce(w, r, buf.Bytes)
			bulk = n == copyBufferSize
		}
		total += n
	}
	return total, unlessEOF(readErr), writeErr
}

// holdsInput reports whether r has data that the kernel would pass over.
func holdsInput(r io.Reader) bool {
	c, ok := r.(*Conn)
	return ok && c.hasUnread()
}

// copyOnce writes what one Read returns.
func copyOnce(w io.Writer, r io.Reader, buf []byte) (written int64, readErr, writeErr error) {
	size, readErr := r.Read(buf)
	if size <= 0 {
		return 0, readErr, nil
	}
	n, writeErr := w.Write(buf[:size])
	if n != size && writeErr == nil {
		writeErr = io.ErrShortWrite
	}
	if writeErr != nil {
		return int64(min(max(n, 0), size)), nil, writeErr
	}
	return int64(n), readErr, nil
}

func unlessEOF(err error) error {
	if err == io.EOF {
		return nil
	}
	return err
}
