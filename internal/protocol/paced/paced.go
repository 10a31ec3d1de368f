// Package paced caps the rate of a byte stream in each direction.
//
// It splits reads and writes into pieces, and waits before each piece until the
// rate allows the earlier ones. Slowing the reader also slows the peer, once the
// stream's receive window is full.
//
// paced.go wraps the stream, and limiter.go does the waiting for one direction.
//
// Each direction has a mutex, which guards its deadline and its queue of callers,
// and is never held during a call of the stream. The package starts no goroutines.
package paced

import (
	"cmp"
	"context"
	"io"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A Stream is a byte stream. Package stream documents its methods.
type Stream interface {
	io.ReadWriter
	WriteBuffers(bufs [][]byte) (int64, error)
	CopyFrom(r io.Reader) (n int64, readErr, writeErr error)
	CopyTo(w io.Writer) (n int64, readErr, writeErr error)
	Flush(ctx context.Context) error
	Peek(atLeast int, f stream.PeekFunc) error
	CloseRead() error
	CloseWrite() error
	CloseWith(o closing.Options) error
	Abort()
	Ping(ctx context.Context) (time.Duration, error)
	SetReadDeadline(t time.Time) error
	SetWriteDeadline(t time.Time) error
	Info() verbs.Info
	Stats() stream.Stats
	Snapshot() closing.Snapshot
}

// New returns s capped at a positive rate.
func New(s Stream, bytesPerSecond float64) Stream {
	return &conn{Stream: s, reads: newLimiter(bytesPerSecond), writes: newLimiter(bytesPerSecond)}
}

// A conn overrides the methods of a Stream that move data or end a wait.
type conn struct {
	Stream
	reads, writes *limiter
}

func (c *conn) Read(b []byte) (int, error) {
	if err := c.reads.enter(); err != nil {
		return 0, err
	}
	defer c.reads.leave()
	return c.reads.transferPiece(b, c.Stream.Read)
}

// Peek counts the bytes that f consumes against the rate.
func (c *conn) Peek(atLeast int, f stream.PeekFunc) error {
	if err := c.reads.enter(); err != nil {
		return err
	}
	defer c.reads.leave()
	_, err := c.reads.transferPiece(nil, func([]byte) (n int, err error) {
		err = c.Stream.Peek(atLeast, func(data []byte, end error) int {
			n = f(data, end)
			return n
		})
		return n, err
	})
	return err
}

func (c *conn) Write(b []byte) (int, error) {
	n, err := c.WriteBuffers([][]byte{b})
	return int(n), err
}

func (c *conn) WriteBuffers(bufs [][]byte) (int64, error) {
	if err := c.writes.enter(); err != nil {
		return 0, err
	}
	defer c.writes.leave()
	var total int64
	for _, b := range bufs {
		for len(b) > 0 {
			n, err := c.writes.transferPiece(b, c.Stream.Write)
			total += int64(n)
			if err != nil {
				return total, err
			}
			b = b[n:]
		}
	}
	return total, nil
}

func (c *conn) CopyFrom(r io.Reader) (n int64, readErr, writeErr error) { return Copy(c, r) }
func (c *conn) CopyTo(w io.Writer) (n int64, readErr, writeErr error)   { return Copy(w, c) }

func (c *conn) SetReadDeadline(t time.Time) error {
	return cmp.Or(c.reads.setDeadline(t), c.Stream.SetReadDeadline(t))
}

func (c *conn) SetWriteDeadline(t time.Time) error {
	return cmp.Or(c.writes.setDeadline(t), c.Stream.SetWriteDeadline(t))
}

// CloseWith counts a call that is waiting for the rate as interrupted, since the stream
// does not know of it.
func (c *conn) CloseWith(o closing.Options) error {
	reading, writing := c.reads.close(), c.writes.close()
	o.InterruptedRead = o.InterruptedRead || reading
	o.InterruptedWrite = o.InterruptedWrite || writing
	return c.Stream.CloseWith(o)
}

func (c *conn) Abort() {
	c.reads.close()
	c.writes.close()
	c.Stream.Abort()
}

// Copy is like io.Copy, but says whether the reader or the writer failed.
func Copy(w io.Writer, r io.Reader) (n int64, readErr, writeErr error) {
	source := &errorSavingReader{r: r}
	// The struct hides any ReadFrom method of w, so that only Write can fail.
	n, writeErr = io.Copy(struct{ io.Writer }{w}, source)
	if writeErr != nil {
		return n, nil, writeErr
	}
	return n, source.err, nil
}

// An errorSavingReader saves the error of r, and returns io.EOF in its place.
type errorSavingReader struct {
	r   io.Reader
	err error
}

func (s *errorSavingReader) Read(b []byte) (int, error) {
	n, err := s.r.Read(b)
	if err != nil && err != io.EOF {
		s.err = err
		return n, io.EOF
	}
	return n, err
}
