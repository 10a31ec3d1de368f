package conn

import (
	"context"
	"io"
	"net"
	"net/netip"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
	"github.com/rdmaconn/rdmaconn/internal/protocol/paced"
	"github.com/rdmaconn/rdmaconn/internal/protocol/plain"
)

// A transport is what a Conn wraps: a stream over one path or several, which may
// be limited to a rate.
type transport = paced.Stream

// A Conn is a byte stream over RDMA, or a plain TCP connection where PlainTCP allows that.
// It implements [net.Conn], and has the methods of a [net.TCPConn] other than File and
// MultipathTCP. One that becomes unreachable is closed by the garbage collector, as a socket is.
type Conn struct {
	transport     transport
	network       string
	local, remote net.Addr
	record        *record
	multipath     *multipath.Conn // nil unless the connection has several paths
	plain         *plain.Conn     // nil unless the connection is plain TCP
	options       socketOptions
	lossCounted   atomic.Bool // ProcessStats.Lost includes this connection
	closing       closeState
	cleanup       runtime.Cleanup
}

// newConn wraps an open stream.
func newConn(network string, opened dial.Conn, outcome dial.Outcome) *Conn {
	var t transport
	switch {
	case opened.Multi != nil:
		t = multipathTransport{opened.Multi}
	case opened.Plain != nil:
		t = opened.Plain
	default:
		t = opened.Single
	}
	info, o := t.Info(), dialOrigin(outcome)
	if opened.Remote.IsValid() {
		info.Local, info.Remote = opened.Local, opened.Remote
		o.upgraded = true
	}
	c := &Conn{
		transport: pace(t, outcome.ServiceRate),
		network:   network,
		multipath: opened.Multi,
		plain:     opened.Plain,
	}
	if c.plain != nil {
		// A wrapper may have addresses of another type.
		c.local, c.remote = c.plain.LocalAddr(), c.plain.RemoteAddr()
	} else {
		c.local, c.remote = tcpAddr(info.Local), tcpAddr(info.Remote)
	}
	c.record = &record{
		source:   streamSource{c.transport, c.multipath},
		local:    c.local,
		remote:   c.remote,
		origin:   o,
		provider: info.Path.Provider,
	}
	c.closeWhenDropped()
	return c
}

// tcpAddr returns a as a *net.TCPAddr, which is what code written for TCP expects.
// It returns nil for the zero AddrPort.
func tcpAddr(a netip.AddrPort) net.Addr {
	if !a.IsValid() {
		return nil
	}
	return net.TCPAddrFromAddrPort(a)
}

// opError wraps err, and counts the first error that shows the connection is lost.
// Each call that can block may end with it, which keeps c alive until then.
func (c *Conn) opError(op string, err error) error {
	runtime.KeepAlive(c)
	if err != nil && !c.lossCounted.Load() && isLoss(err) {
		alreadyCounted := c.lossCounted.Swap(true)
		if !alreadyCounted {
			process.count(c.record.provider, func(s *counts) { s.Lost++ })
		}
	}
	return opError(op, c.network, c.local, c.remote, err)
}

// Read implements [net.Conn]. Data that arrived before a failure can still be read.
func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.transport.Read(p)
	if err != nil {
		err = c.opError("read", err)
	}
	return n, err
}

// Write implements [net.Conn]. It blocks while the peer has no room. A lone write
// is sent at once, and a run of short ones may be joined, as TCP joins them. Another
// rdmaconn peer buffers 256 KiB before its application reads, or even accepts the
// connection.
//
// After the peer has closed, Write fails with syscall.EPIPE, except that one
// write of up to 1 KiB is discarded without an error, as it would be by TCP.
func (c *Conn) Write(p []byte) (int, error) {
	n, err := c.transport.Write(p)
	if err != nil {
		err = c.opError("write", err)
	}
	return n, err
}

// WriteBuffers writes the concatenation of bufs as one Write would, and does
// not change them. Prefer it to [net.Buffers.WriteTo], which calls Write for each.
func (c *Conn) WriteBuffers(bufs net.Buffers) (int64, error) {
	n, err := c.transport.WriteBuffers(bufs)
	return n, c.opError("writev", err)
}

// ReadFrom implements [io.ReaderFrom]. In a long copy, r reads directly into
// the connection's send buffer. A plain connection uses splice and sendfile.
func (c *Conn) ReadFrom(r io.Reader) (int64, error) {
	n, readErr, writeErr := c.transport.CopyFrom(r)
	if writeErr != nil {
		return n, c.opError("readfrom", writeErr)
	}
	return n, readErr
}

// WriteTo implements [io.WriterTo]. It passes w the receive buffer itself,
// without a copy. A plain connection uses splice to a TCP connection, a file or another
// plain connection.
func (c *Conn) WriteTo(w io.Writer) (int64, error) {
	dst, unwrap := w.(*Conn)
	unwrap = unwrap && c.plain != nil
	if unwrap {
		w = dst.transport // so that package plain recognises a connection of its own
	}
	n, readErr, writeErr := c.transport.CopyTo(w)
	if readErr != nil {
		return n, c.opError("writeto", readErr)
	}
	if unwrap {
		return n, dst.opError("write", writeErr)
	}
	return n, writeErr
}

// CloseRead makes Read, also one that is blocked, return [io.EOF] where it would wait. As
// with TCP on Linux, the peer is not told, and what it has sent or goes on to send can
// still be read. On a plain connection it is the method of [net.TCPConn].
func (c *Conn) CloseRead() error { return c.opError("close", c.transport.CloseRead()) }

// CloseWrite ends the stream in one direction: the peer reads what was written,
// then [io.EOF].
func (c *Conn) CloseWrite() error { return c.opError("close", c.transport.CloseWrite()) }

// LocalAddr returns the local address, a [*net.TCPAddr]. A plain connection has that of the
// connection which it wraps.
func (c *Conn) LocalAddr() net.Addr { return c.local }

// RemoteAddr returns the peer's address, as [Conn.LocalAddr] does the local one.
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
	c.closing.setWriteDeadline(t)
	return c.opError("set", c.transport.SetWriteDeadline(t))
}

// Ping measures one round trip to the peer's back end. It waits in line behind the
// data already written. It sends no data, and the peer's application takes no part.
//
// On iWARP the answer may be TCP's ack, which the system of a peer written in C
// can delay by tens of milliseconds. If not even that ack is visible, as between
// an adapter and such a peer, Ping fails with [errors.ErrUnsupported]. It always does
// on a plain connection.
func (c *Conn) Ping(ctx context.Context) (time.Duration, error) {
	rtt, err := c.transport.Ping(ctx)
	return rtt, c.opError("ping", err)
}

// Info reports the connection's path and settings, and why they were chosen.
func (c *Conn) Info() Info {
	info := streamSource{c.transport, c.multipath}.info(&c.record.origin)
	info.Unapplied = append(info.Unapplied, c.options.unapplied(&info)...)
	return info
}
