package plain

import (
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/bufpool"
	"github.com/rdmaconn/rdmaconn/internal/base/sealed"
	"github.com/rdmaconn/rdmaconn/internal/base/tcpsock"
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

// A Conn is a plain connection. It is safe for concurrent use. Package stream documents
// the methods that have no comment here.
type Conn struct {
	conn   net.Conn
	socket Socket // conn itself or what it wraps, or nil if neither is a socket

	reading sync.Mutex
	unread  []byte                   // has been taken from conn, and is read next
	screen  func(first []byte) error // nil once the first input has passed it

	writing  sync.Mutex
	parts    net.Buffers // what is left of a WriteBuffers, here to save an allocation
	watchdog watchdog

	settings settings

	received, sent atomic.Int64
	writeShutdown  atomic.Bool
	closed         atomic.Bool
	onUnanswered   atomic.Pointer[func()] // nil once it has been called
	lost           atomic.Pointer[error]  // why the peer is lost, or nil
}

// New wraps c, which is normally a *net.TCPConn, and applies o to its socket. unread holds
// the bytes that have been read from c already, which Read returns first. New keeps it.
func New(c net.Conn, unread []byte, o verbs.Options) *Conn {
	p := &Conn{conn: c, socket: tcpsock.Find(c), unread: unread}
	p.received.Store(int64(len(unread)))
	p.apply(o)
	p.initWatchdog()
	return p
}

// LocalAddr is as for net.Conn.
func (c *Conn) LocalAddr() net.Addr { return c.conn.LocalAddr() }

// RemoteAddr is as for net.Conn.
func (c *Conn) RemoteAddr() net.Addr { return c.conn.RemoteAddr() }

// Read is as for net.Conn.
func (c *Conn) Read(b []byte) (int, error) {
	c.reading.Lock()
	defer c.reading.Unlock()
	if c.screen != nil && len(b) > 0 {
		if err := c.screenLocked(); err != nil {
			return 0, err
		}
	}
	if len(c.unread) == 0 {
		return c.receive(b)
	}
	if err := c.checkReadable(); err != nil {
		return 0, err
	}
	n := copy(b, c.unread)
	c.skipLocked(n)
	return n, nil
}

func (c *Conn) skipLocked(n int) {
	c.unread = c.unread[n:]
	if len(c.unread) == 0 {
		c.unread = nil // frees its memory
	}
}

// receive reads from the wrapped connection.
func (c *Conn) receive(b []byte) (int, error) {
	if c.closed.Load() {
		return 0, net.ErrClosed
	}
	n, err := c.conn.Read(b)
	c.received.Add(int64(n))
	if err != nil {
		err = c.readError(err)
	}
	return n, err
}

// checkReadable returns the error of a closed connection or an expired read deadline.
func (c *Conn) checkReadable() error {
	if c.closed.Load() {
		return net.ErrClosed
	}
	if raw := c.rawSocket(); raw != nil {
		return bare(raw.Read(func(uintptr) bool { return true }))
	}
	return nil
}

func (c *Conn) hasUnread() bool {
	c.reading.Lock()
	defer c.reading.Unlock()
	return len(c.unread) > 0
}

// Peek is as for stream.Conn, except that it sees what is in the socket only if it waits.
func (c *Conn) Peek(atLeast int, f stream.PeekFunc) error {
	c.reading.Lock()
	defer c.reading.Unlock()
	if err := c.checkReadable(); err != nil {
		return err
	}
	buf := bufpool.Get(stream.MaxPeek)
	defer buf.Release()
	var end error
	for len(c.unread) < atLeast && end == nil {
		if c.screen != nil {
			end = c.screenLocked()
			continue
		}
		var n int
		n, end = c.receive(buf.Bytes[:stream.MaxPeek-len(c.unread)])
		c.unread = append(c.unread, buf.Bytes[:n]...)
	}
	if end != nil && end != io.EOF && end != c.loss() {
		return end
	}
	n := copy(buf.Bytes, c.unread)
	c.skipLocked(f(buf.Bytes[:n], end))
	return nil
}

// Write is as for net.Conn.
func (c *Conn) Write(b []byte) (int, error) {
	c.writing.Lock()
	defer c.writing.Unlock()
	if err := c.beginWriteLocked(); err != nil {
		return 0, err
	}
	n, err := c.conn.Write(b)
	c.sent.Add(int64(n))
	if err != nil {
		err = c.translate(err)
	}
	return n, err
}

// WriteBuffers uses writev, unless a wrapper hides it.
func (c *Conn) WriteBuffers(bufs [][]byte) (int64, error) {
	c.writing.Lock()
	defer c.writing.Unlock()
	if err := c.beginWriteLocked(); err != nil {
		return 0, err
	}
	c.parts = append(c.parts[:0], bufs...) // WriteTo changes the slices that it is given
	copied := c.parts
	n, err := c.parts.WriteTo(c.conn)
	clear(copied)
	c.parts = copied
	c.sent.Add(n)
	return n, c.translate(err)
}

// beginWriteLocked returns why nothing can be written, or else starts the watchdog.
func (c *Conn) beginWriteLocked() error {
	if err := c.ended(); err != nil {
		return err
	}
	c.startWatchdogLocked()
	return nil
}

// SetReadDeadline is as for net.Conn.
func (c *Conn) SetReadDeadline(t time.Time) error {
	err := c.conn.SetReadDeadline(t)
	if c.closed.Load() {
		c.interruptCalls()
		return net.ErrClosed
	}
	return bare(err)
}

// SetWriteDeadline is as for net.Conn.
func (c *Conn) SetWriteDeadline(t time.Time) error {
	err := c.conn.SetWriteDeadline(t)
	if c.ended() != nil {
		c.interruptCalls()
	}
	if c.closed.Load() {
		return net.ErrClosed
	}
	return bare(err)
}

// interruptCalls ends the writes of a connection that is closed or lost, and the reads of
// a closed one, while its socket stays open. It does so with a deadline, so it has to be
// called again after the application has set another.
func (c *Conn) interruptCalls() {
	past := time.Unix(1, 0)
	_ = c.conn.SetWriteDeadline(past) // it fails only if the calls have ended anyway
	if c.closed.Load() {
		_ = c.conn.SetReadDeadline(past)
	}
}

// Stats counts the bytes that have passed to and from the socket. The kernel does not say
// when a write stalls, and keeps the window itself.
func (c *Conn) Stats() stream.Stats {
	return stream.Stats{BytesReceived: c.received.Load(), BytesSent: c.sent.Load()}
}
