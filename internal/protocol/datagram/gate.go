package datagram

import (
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
)

// longAgo is a time in the past. As a deadline, it ends a wait at once.
var longAgo = time.Unix(1, 0)

// SetReadDeadline is like the method of net.PacketConn.
func (t *Table) SetReadDeadline(at time.Time) { t.gate.setReadDeadline(at) }

// SetWriteDeadline is like the method of net.PacketConn.
func (t *Table) SetWriteDeadline(at time.Time) { t.gate.setWriteDeadline(at) }

// A gate holds a table's deadlines. It knows the queue pair and the streams in
// which callers are blocked, and passes the deadlines on to them.
//
// Readers normally wait for the table's inbox. But if one queue pair is the only
// source of messages, they read directly from it, which saves a goroutine switch.
type gate struct {
	mu          sync.Mutex
	read, write deadline
	closed      bool

	// direct is the socket from which readers read directly, or nil.
	direct *Socket
	// directStarted is closed and replaced when direct is set, to wake the readers
	// that are waiting for the inbox.
	directStarted chan struct{}
	// writing holds the links in whose streams a write is in progress.
	writing map[*link]struct{}
}

// A deadline closes a channel when it expires. It implements progress.Waker.
type deadline struct {
	*sync.Mutex // the gate's, which the methods need

	at      time.Time
	timer   progress.Deadline
	expired chan struct{}
}

func (d *deadline) Wake() {
	if !isClosed(d.expired) {
		close(d.expired)
	}
}

func (d *deadline) set(at time.Time) {
	if isClosed(d.expired) {
		d.expired = make(chan struct{})
	}
	d.at = at
	d.timer.Set(d, at)
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func (g *gate) init() {
	g.read = deadline{Mutex: &g.mu, expired: make(chan struct{})}
	g.write = deadline{Mutex: &g.mu, expired: make(chan struct{})}
	g.directStarted = make(chan struct{})
	g.writing = make(map[*link]struct{})
}

func (g *gate) setReadDeadline(at time.Time) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.closed {
		g.applyReadDeadline(at)
	}
}

func (g *gate) setWriteDeadline(at time.Time) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.closed {
		g.applyWriteDeadline(at)
	}
}

// close makes both deadlines expire, and ignores later ones.
func (g *gate) close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.closed = true
	g.applyReadDeadline(longAgo)
	g.applyWriteDeadline(longAgo)
}

func (g *gate) isClosed() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.closed
}

// applyReadDeadline needs g.mu.
func (g *gate) applyReadDeadline(at time.Time) {
	g.read.set(at)
	if g.direct != nil {
		_ = g.direct.qp.SetReadDeadline(at) // Receive reports a queue pair that has failed
	}
}

// applyWriteDeadline needs g.mu.
func (g *gate) applyWriteDeadline(at time.Time) {
	g.write.set(at)
	for l := range g.writing {
		_ = l.conn.SetWriteDeadline(at) // Write reports a stream that has failed
	}
}

// writeExpired returns a channel that is closed when the write deadline expires.
func (g *gate) writeExpired() <-chan struct{} {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.write.expired
}

// writeTo writes to a link's stream under the write deadline, even if that changes
// during the write.
func (g *gate) writeTo(l *link, b []byte) (int, error) {
	g.mu.Lock()
	g.writing[l] = struct{}{}
	_ = l.conn.SetWriteDeadline(g.write.at)
	g.mu.Unlock()
	defer func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		delete(g.writing, l)
	}()
	return l.conn.Write(b)
}

// beginRead tells a reader where to wait. If direct is not nil, the reader reads
// from it and then calls direct.readers.Done. Otherwise it waits for the inbox until
// one of the channels is closed.
func (g *gate) beginRead() (direct *Socket, expired, directStarted <-chan struct{}) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.direct != nil && g.direct.ctx.Err() == nil {
		direct = g.direct
		direct.readers.Add(1)
	}
	return direct, g.read.expired, g.directStarted
}

// startDirectReads makes readers read directly from s if it is the only source of
// messages, and reports whether it did. If they are reading from another socket,
// it tells that socket to stop them.
func (g *gate) startDirectReads(s *Socket) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if other := g.direct; other != nil {
		if !isClosed(other.anotherSocket) {
			close(other.anotherSocket)
		}
		return false
	}
	if !s.isOnlySource() {
		return false
	}
	_ = s.qp.SetReadDeadline(g.read.at)
	g.direct = s
	close(g.directStarted)
	g.directStarted = make(chan struct{})
	return true
}

// stopDirectReads undoes startDirectReads, and returns once the readers have left s.
func (g *gate) stopDirectReads(s *Socket) {
	g.mu.Lock()
	g.direct = nil
	g.mu.Unlock()
	_ = s.qp.SetReadDeadline(longAgo)
	s.readers.Wait()
	_ = s.qp.SetReadDeadline(time.Time{})
}

// isDirect reports whether readers read directly from s.
func (g *gate) isDirect(s *Socket) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.direct == s
}
