package conn

import (
	"context"
	"io"
	"net"
	"sync/atomic"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A transport is a byte stream, as package stream defines its methods.
type transport interface {
	io.ReadWriteCloser
	WriteBuffers(bufs [][]byte) (int64, error)
	CopyFrom(r io.Reader) (n int64, readErr, writeErr error)
	CopyTo(w io.Writer) (n int64, readErr, writeErr error)
	CloseWrite() error
	Abort()
	Ping(ctx context.Context) (time.Duration, error)
	SetReadDeadline(t time.Time) error
	SetWriteDeadline(t time.Time) error
	Info() verbs.Info
	Stats() stream.Stats
}

// A Conn is a byte stream over RDMA. It implements [net.Conn].
type Conn struct {
	transport     transport
	network       string
	local, remote net.Addr
	origin        origin
	paths         *multipath.Conn // beneath transport, if there are several
	lost          atomic.Bool     // a loss has been counted
}

func newConn(network string, t transport, o origin) *Conn {
	info := t.Info()
	return &Conn{transport: t, network: network, local: tcpAddr(info.Local), remote: tcpAddr(info.Remote), origin: o}
}

func (c *Conn) opError(op string, err error) error {
	if err != nil && !c.lost.Load() && isLoss(err) && !c.lost.Swap(true) {
		process.count(func(s *ProcessStats) { s.Lost++ })
	}
	return opError(op, c.network, c.local, c.remote, err)
}

// Read implements [net.Conn]. What arrived before a failure can still be read.
func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.transport.Read(p)
	if err != nil {
		err = c.opError("read", err)
	}
	return n, err
}

// Write implements [net.Conn]. It sends at once, and blocks while the peer has
// no room. A peer of this package takes 256 KiB before it reads or even accepts.
//
// After the peer has closed, Write fails with syscall.EPIPE, except that one
// write of up to 1 KiB is discarded without complaint, as TCP would.
func (c *Conn) Write(p []byte) (int, error) {
	n, err := c.transport.Write(p)
	if err != nil {
		err = c.opError("write", err)
	}
	return n, err
}

// WriteBuffers writes the concatenation of bufs as one Write would, and does
// not change them. [net.Buffers.WriteTo] would call Write for each.
func (c *Conn) WriteBuffers(bufs net.Buffers) (int64, error) {
	n, err := c.transport.WriteBuffers(bufs)
	return n, c.opError("writev", err)
}

// ReadFrom implements [io.ReaderFrom]. In a long copy, r reads straight into
// the memory that is sent from.
func (c *Conn) ReadFrom(r io.Reader) (int64, error) {
	n, readErr, writeErr := c.transport.CopyFrom(r)
	if writeErr != nil {
		return n, c.opError("readfrom", writeErr)
	}
	return n, readErr
}

// WriteTo implements [io.WriterTo]. It hands w the memory where data arrives.
func (c *Conn) WriteTo(w io.Writer) (int64, error) {
	n, readErr, writeErr := c.transport.CopyTo(w)
	if readErr != nil {
		return n, c.opError("writeto", readErr)
	}
	return n, writeErr
}

// CloseWrite ends the stream in one direction: the peer reads what was written,
// then [io.EOF].
func (c *Conn) CloseWrite() error { return c.opError("close", c.transport.CloseWrite()) }

// Close ends the stream and unblocks other calls. It returns nil once all that
// Write accepted has reached the peer, so that the process may exit, or once
// the peer has closed too. Otherwise it fails, within the failure timeout.
func (c *Conn) Close() error {
	defer process.closed(c)
	return c.opError("close", c.transport.Close())
}

// Abort closes the connection at once and abandons what has not been delivered.
// A peer of this package gets [ErrPeerLost] in place of [io.EOF], and so cannot
// take a part of the stream for the whole.
func (c *Conn) Abort() {
	c.transport.Abort()
	process.closed(c)
}

// LocalAddr returns the local address, a [*net.TCPAddr].
func (c *Conn) LocalAddr() net.Addr { return c.local }

// RemoteAddr returns the peer's address, a [*net.TCPAddr].
func (c *Conn) RemoteAddr() net.Addr { return c.remote }

// SetDeadline implements [net.Conn].
func (c *Conn) SetDeadline(t time.Time) error {
	if err := c.SetReadDeadline(t); err != nil {
		return err
	}
	return c.SetWriteDeadline(t)
}

// SetReadDeadline implements [net.Conn].
func (c *Conn) SetReadDeadline(t time.Time) error {
	return c.opError("set", c.transport.SetReadDeadline(t))
}

// SetWriteDeadline implements [net.Conn].
func (c *Conn) SetWriteDeadline(t time.Time) error {
	return c.opError("set", c.transport.SetWriteDeadline(t))
}

// Ping measures one round trip to the peer's back end, behind whatever has been
// written. It sends no data, and the peer's application takes no part.
//
// On iWARP the answer may be TCP's acknowledgement, which a C peer's system can
// delay by tens of milliseconds. Where not even that can be seen, as on an
// adapter towards a C peer, Ping fails with [errors.ErrUnsupported].
func (c *Conn) Ping(ctx context.Context) (time.Duration, error) {
	rtt, err := c.transport.Ping(ctx)
	return rtt, c.opError("ping", err)
}

// Info says what the connection got, and why.
func (c *Conn) Info() Info {
	info := c.origin.info(c.transport.Info())
	if c.paths != nil {
		status := c.paths.Status()
		info.Paths, info.Redundant = pathInfos(status), status.Redundant
	}
	return info
}
