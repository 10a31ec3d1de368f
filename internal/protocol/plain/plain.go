// Package plain gives an ordinary TCP connection the methods of a stream, for a peer
// that speaks no RDMA. It adds nothing to the bytes on the wire.
package plain

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/sealed"
	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// Provider names plain TCP in paths, attempts and counters. It has no queue pairs.
type Provider struct{ sealed.Seal }

// Network implements provider.Provider.
func (Provider) Network() string { return "tcp" }

// Backend implements provider.Provider.
func (Provider) Backend() provider.Backend { return provider.Kernel }

// Devices implements provider.Provider. TCP uses no RDMA device.
func (Provider) Devices() ([]provider.Device, error) { return nil, nil }

// A Conn is a plain connection.
type Conn struct {
	net.Conn
	unread []byte
}

// New wraps c, which is normally a *net.TCPConn. unread holds the bytes that have been
// read from c already, which Read returns first.
func New(c net.Conn, unread []byte, _ verbs.Options) *Conn { return &Conn{Conn: c, unread: unread} }

func (c *Conn) Read(b []byte) (int, error) {
	if len(c.unread) == 0 {
		return c.Conn.Read(b)
	}
	n := copy(b, c.unread)
	c.unread = c.unread[n:]
	return n, nil
}

// WriteBuffers writes the concatenation of bufs.
func (c *Conn) WriteBuffers(bufs [][]byte) (int64, error) {
	copied := append(net.Buffers(nil), bufs...)
	return copied.WriteTo(c.Conn)
}

// CopyFrom writes all that r has.
func (c *Conn) CopyFrom(r io.Reader) (n int64, readErr, writeErr error) {
	n, err := io.Copy(c.Conn, r)
	return n, nil, err
}

// CopyTo writes all that arrives to w.
func (c *Conn) CopyTo(w io.Writer) (n int64, readErr, writeErr error) {
	n, err := io.Copy(w, struct{ io.Reader }{c})
	return n, err, nil
}

// Flush is not supported.
func (c *Conn) Flush(context.Context) error { return errors.ErrUnsupported }

// Ping is not supported.
func (c *Conn) Ping(context.Context) (time.Duration, error) { return 0, errors.ErrUnsupported }

// CloseWrite ends the stream in one direction.
func (c *Conn) CloseWrite() error {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return errors.ErrUnsupported
}

// CloseWith closes the connection.
func (c *Conn) CloseWith(closing.Options) error { return c.Close() }

// Abort closes the connection at once.
func (c *Conn) Abort() { c.Close() }

// Stats returns the connection's counters.
func (c *Conn) Stats() stream.Stats { return stream.Stats{} }

// Info describes the connection.
func (c *Conn) Info() verbs.Info {
	local, remote := addrOf(c.LocalAddr()), addrOf(c.RemoteAddr())
	path := provider.Path{Provider: Provider{}, Local: local.Addr(), Remote: remote}
	return verbs.Info{Local: local, Remote: remote, Path: path}
}

// addrOf returns the zero AddrPort for anything but a TCP address.
func addrOf(a net.Addr) netip.AddrPort {
	tcp, ok := a.(*net.TCPAddr)
	if !ok {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(tcp.AddrPort().Addr().Unmap(), tcp.AddrPort().Port())
}
