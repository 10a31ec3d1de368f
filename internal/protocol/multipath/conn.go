// Package multipath is one byte stream over several paths, each a stream of its
// own. docs/multipath.md has the protocol. Errors are bare: package conn wraps
// them.
//
// No goroutine belongs to a path. A blocked call polls the path on which it
// expects news, and the others are served from their streams' background
// polling. Nothing ever waits inside one path, since that may be dead.
package multipath

import (
	"cmp"
	"context"
	"net"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
)

// Config configures one end of a connection.
type Config struct {
	// Timeout is how long the connection outlives the last working path.
	Timeout time.Duration
	// MaxWindow bounds the replay buffer and the receive buffer, each. Zero means
	// stream.DefaultMaxWindow.
	MaxWindow int
	// Notify, if not nil, is told of each change of a path's state, in order.
	Notify func(Event)
}

// A Conn is a stream over several paths. It is safe for concurrent use.
type Conn struct {
	config    Config
	secret    secret
	stripe    bool
	maxWindow int64
	redialer  Redialer   // nil at the listener's end
	opened    verbs.Info // has the connection's addresses, and the rest of its first stream

	ctx     context.Context // ends with the connection
	cancel  context.CancelFunc
	workers sync.WaitGroup

	mu      sync.Mutex // comes before the streams' locks
	changed sync.Cond
	polled  *path // the path on which a call is waiting

	slots  []slot
	active *path // the best path that works, or nil
	source *path // the one that data last came on, while it works

	reader, writer progress.Turn
	in             inbound
	out            outbound
	clock          clock
	events         eventQueue

	started    bool // the dialer has made its first frame
	shutdown   bool // this end writes no more
	closed     bool
	peerClosed bool
	peerDone   bool // the peer knows of our close, and needs nothing more
	pardon     stream.PostCloseWrite
	err        error
}

func newConn(t terms, s secret, cfg Config) *Conn {
	c := &Conn{
		config: cfg, secret: s, stripe: t.stripe, slots: make([]slot, t.paths),
		maxWindow: int64(max(cmp.Or(cfg.MaxWindow, stream.DefaultMaxWindow), firstWindow)),
		in:        inbound{window: firstWindow, limit: firstWindow, end: noEnd, turnStart: time.Now()},
		out:       outbound{window: firstWindow, limit: firstWindow},
	}
	c.changed.L = &c.mu
	c.ctx, c.cancel = context.WithCancel(context.Background())
	for i := range c.slots {
		c.slots[i].index = i
	}
	return c
}

// wait unlocks c until something may have changed. It polls p meanwhile, unless
// that is nil or another call is polling.
func (c *Conn) wait(p *path) {
	if p == nil || c.polled != nil {
		c.changed.Wait()
		return
	}
	c.poll(p, nil)
	c.serve(p)
}

func (c *Conn) poll(p *path, l *stream.DirectRead) int {
	c.polled = p
	c.mu.Unlock()
	n := p.link.WaitEvent(l)
	c.mu.Lock()
	c.polled = nil
	return n
}

// awaitAnswer is wait for a call that needs to hear from the peer, whatever
// unread data is in the way.
func (c *Conn) awaitAnswer(p *path) {
	c.in.impatient++
	if c.catchUp() {
		c.flush()
	} else {
		c.wait(p)
	}
	c.in.impatient--
}

// wake ends every wait.
func (c *Conn) wake() {
	if c.polled != nil {
		c.polled.link.InterruptWait()
	}
	c.changed.Broadcast()
}

// serve acts on whatever has happened on p. It unlocks c meanwhile.
func (c *Conn) serve(p *path) {
	c.receive(p)
	c.follow()
}

// follow draws the consequences of what has been received. It unlocks c meanwhile.
func (c *Conn) follow() {
	c.catchUp()
	c.flush()
	c.wake()
}

// waker is the Conn as its deadlines see it.
type waker Conn

func (w *waker) Lock()   { w.mu.Lock() }
func (w *waker) Unlock() { w.mu.Unlock() }
func (w *waker) Wake()   { (*Conn)(w).wake() }

// wakeWhen ends every wait when ctx does, until stop is called.
func (c *Conn) wakeWhen(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.wake()
	})
}

// SetReadDeadline is as for net.Conn.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.reader.SetDeadline((*waker)(c), t) }

// SetWriteDeadline is as for net.Conn.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.writer.SetDeadline((*waker)(c), t) }

// Ping times a round trip on the active path, or on the one that takes over.
func (c *Conn) Ping(ctx context.Context) (time.Duration, error) {
	defer c.wakeWhen(ctx)()
	c.mu.Lock()
	defer c.mu.Unlock()
	var (
		asked *path
		mark  int64
	)
	for start := time.Now(); ; {
		switch {
		case c.closed:
			return 0, net.ErrClosed
		case asked != nil && asked.acked >= mark:
			return time.Since(start), nil
		case c.err != nil:
			return 0, c.err
		case ctx.Err() != nil:
			return 0, ctx.Err()
		case c.active != nil && c.active != asked:
			asked, mark = c.active, c.probe(c.active)
			c.flush()
		default:
			c.awaitAnswer(c.active)
		}
	}
}
