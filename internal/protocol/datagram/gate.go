package datagram

import (
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
)

// longAgo is a deadline that has passed.
var longAgo = time.Unix(1, 0)

// A gate holds a table's deadlines, and passes them on to the queue pair and the
// streams in which its callers wait. Its lock comes before theirs.
type gate struct {
	passing     sync.Mutex
	read, write deadline
	isShut      bool

	// direct is the socket that readers wait in themselves, or nil while they
	// wait for the inbox. redirected is closed when it becomes a socket.
	direct     *Socket
	redirected chan struct{}
	writing    map[*link]struct{}
}

// A deadline closes a channel when it expires. It is a progress.Waker.
type deadline struct {
	*sync.Mutex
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

func (g *gate) initGate() {
	for _, d := range []*deadline{&g.read, &g.write} {
		d.Mutex, d.expired = &g.passing, make(chan struct{})
	}
	g.redirected, g.writing = make(chan struct{}), make(map[*link]struct{})
}

// SetReadDeadline is as for net.PacketConn.
func (g *gate) SetReadDeadline(at time.Time) {
	g.passing.Lock()
	defer g.passing.Unlock()
	if g.isShut {
		return
	}
	g.read.set(at)
	if g.direct != nil {
		_ = g.direct.qp.SetReadDeadline(at) // Receive reports a queue pair that has failed
	}
}

// SetWriteDeadline is as for net.PacketConn.
func (g *gate) SetWriteDeadline(at time.Time) {
	g.passing.Lock()
	defer g.passing.Unlock()
	if g.isShut {
		return
	}
	g.write.set(at)
	for l := range g.writing {
		_ = l.conn.SetWriteDeadline(at) // Write reports a stream that has failed
	}
}

// shutGate lets both deadlines expire for good.
func (g *gate) shutGate() {
	g.passing.Lock()
	defer g.passing.Unlock()
	g.isShut = true
	g.read.set(longAgo)
	g.write.set(longAgo)
	if g.direct != nil {
		_ = g.direct.qp.SetReadDeadline(longAgo)
	}
	for l := range g.writing {
		_ = l.conn.SetWriteDeadline(longAgo)
	}
}

func (g *gate) writeExpired() <-chan struct{} {
	g.passing.Lock()
	defer g.passing.Unlock()
	return g.write.expired
}

// writeTo writes to a link's stream under the write deadline.
func (g *gate) writeTo(l *link, b []byte) (int, error) {
	g.passing.Lock()
	g.writing[l] = struct{}{}
	_ = l.conn.SetWriteDeadline(g.write.at)
	g.passing.Unlock()
	defer func() {
		g.passing.Lock()
		defer g.passing.Unlock()
		delete(g.writing, l)
	}()
	return l.conn.Write(b)
}

// enter returns what a reader waits in: a socket, of whose readers it is then
// one, or else the inbox until a channel is closed.
func (g *gate) enter() (direct *Socket, expired, redirected <-chan struct{}) {
	g.passing.Lock()
	defer g.passing.Unlock()
	if g.direct != nil && g.direct.ctx.Err() == nil {
		direct = g.direct
		direct.readers.Add(1)
	}
	return direct, g.read.expired, g.redirected
}

// claim has readers wait in s if alone says so. Otherwise it tells the socket
// that they do wait in to give way.
func (g *gate) claim(s *Socket, alone func() bool) bool {
	g.passing.Lock()
	defer g.passing.Unlock()
	if other := g.direct; other != nil {
		if !isClosed(other.crowded) {
			close(other.crowded)
		}
		return false
	}
	if !alone() {
		return false
	}
	_ = s.qp.SetReadDeadline(g.read.at)
	close(g.redirected)
	g.direct, g.redirected = s, make(chan struct{})
	return true
}

// yield undoes claim, and returns once the readers have left s.
func (g *gate) yield(s *Socket) {
	g.passing.Lock()
	g.direct = nil
	g.passing.Unlock()
	_ = s.qp.SetReadDeadline(longAgo)
	s.readers.Wait()
	_ = s.qp.SetReadDeadline(time.Time{})
}

func (g *gate) isDirect(s *Socket) bool {
	g.passing.Lock()
	defer g.passing.Unlock()
	return g.direct == s
}
