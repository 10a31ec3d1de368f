package conn

import (
	"context"
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
)

// A Listener accepts streams. It implements [net.Listener].
//
// As with TCP, a connection is complete before it is accepted, and a handshake
// that fails never makes Accept fail.
type Listener struct {
	config  ListenConfig
	network string
	addr    net.Addr
	binder  *binder[verbs.Listener]
	joins   multipath.Table

	ctx        context.Context // ends with Close
	cancel     context.CancelFunc
	handshakes sync.WaitGroup

	queue acceptQueue
}

// An acceptQueue holds the streams that wait for Accept.
type acceptQueue struct {
	sync.Mutex
	changed  sync.Cond
	ready    []*Conn
	reserved int // ready, or still in their handshake
	deadline progress.Deadline
	closed   bool
}

// Wake implements progress.Waker.
func (q *acceptQueue) Wake() { q.changed.Broadcast() }

func newListener(lc *ListenConfig, network string) *Listener {
	l := &Listener{config: *lc, network: network}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	l.queue.changed.L = &l.queue.Mutex
	return l
}

// Accept waits for the next connection, a [*Conn].
func (l *Listener) Accept() (net.Conn, error) {
	q := &l.queue
	q.Lock()
	defer q.Unlock()
	for ; ; q.changed.Wait() {
		switch {
		case q.closed:
			return nil, l.opError("accept", net.ErrClosed)
		case q.deadline.Expired():
			return nil, l.opError("accept", os.ErrDeadlineExceeded)
		case len(q.ready) > 0:
			c := q.ready[0]
			q.ready[0], q.ready = nil, q.ready[1:]
			q.reserved--
			return c, nil
		}
	}
}

// SetDeadline makes Accept fail with a timeout from t on, or never if t is zero.
func (l *Listener) SetDeadline(t time.Time) error {
	l.queue.Lock()
	defer l.queue.Unlock()
	if l.queue.closed {
		return l.opError("set", net.ErrClosed)
	}
	l.queue.deadline.Set(&l.queue, t)
	return nil
}

// Addr returns the address and port listened on, a [*net.TCPAddr].
func (l *Listener) Addr() net.Addr { return l.addr }

// Bindings lists the providers and addresses that the listener serves now, and,
// with their Err set, those that it cannot.
func (l *Listener) Bindings() []Attempt { return l.binder.status() }

// Close frees the port and drops the connections that have not been accepted.
// Those that have been carry on, but can no longer replace a path that they lose.
// A second Close fails, but it too returns only once the port is free.
func (l *Listener) Close() error {
	q := &l.queue
	q.Lock()
	closed, dropped := q.closed, q.ready
	q.closed, q.ready = true, nil
	q.deadline.Set(q, time.Time{})
	q.Wake()
	q.Unlock()
	l.cancel()
	if l.binder.close(); closed {
		return l.opError("close", net.ErrClosed)
	}
	l.handshakes.Wait()
	for _, c := range dropped {
		c.Abort()
	}
	return nil
}

func (l *Listener) opError(op string, err error) error {
	return opError(op, l.network, nil, l.addr, err)
}

// errNotAStream refuses a handshake that is meant for no application's Accept.
var errNotAStream = fmt.Errorf("%w: the request is not for a stream", verbs.ErrProtocol)

// handle takes up a request without waiting for the peer.
func (l *Listener) handle(_ context.Context, p verbs.Provider, req verbs.Request) {
	_, remote := req.Addrs()
	failed := func(err error) {
		l.config.Trace.attemptFailed(Attempt{Provider: p, Addr: remote, Err: verbs.AtStage(StageAccept, err)})
	}
	hello, err := stream.ParseHello(req.Params().PrivateData)
	if err == nil && hello.Probe {
		err = errNotAStream
	}
	if err == nil && multipath.Joins(hello.Extension) {
		l.handleJoin(req, hello, failed)
		return
	}
	if err == nil && !l.reserve() {
		err = stream.ErrBacklog
	}
	if err != nil {
		_ = req.Reject(stream.Refusal(err)) // the peer may have gone
		failed(err)
		return
	}
	l.handshakes.Go(func() {
		cfg := l.streamConfig()
		cfg.Trace = l.config.Trace.stages(p, remote)
		c, err := l.handshake(req, hello, cfg)
		if l.deliver(c); err != nil {
			failed(err)
		}
	})
}

func (l *Listener) streamConfig() stream.Config {
	return stream.Config{Options: l.config.options(), MaxWindow: l.config.MaxWindow}
}

func (l *Listener) handshake(req verbs.Request, hello stream.Hello, cfg stream.Config) (*Conn, error) {
	cfg.Class = hello.ClassFor(cfg.Class)
	if multipath.Offers(hello.Extension) {
		return l.acceptTogether(req, hello, cfg)
	}
	s, err := stream.Accept(l.ctx, req, hello, cfg)
	if err != nil {
		return nil, err
	}
	if hello.Racing {
		if err := s.AwaitCommit(l.ctx); err != nil {
			s.Abort()
			return nil, err
		}
	}
	c := newConn(l.network, s, origin{options: cfg.Options})
	l.config.Trace.connected(c.Info)
	return c, nil
}

func (l *Listener) reserve() bool {
	l.queue.Lock()
	defer l.queue.Unlock()
	if l.queue.reserved >= l.config.backlog() {
		return false
	}
	l.queue.reserved++
	return true
}

// deliver puts c in the place reserved for it, or gives that up if c is nil.
func (l *Listener) deliver(c *Conn) {
	if c != nil {
		process.opened(c, nil)
	}
	q := &l.queue
	q.Lock()
	queued := c != nil && !q.closed
	if queued {
		q.ready = append(q.ready, c)
		q.changed.Signal()
	} else {
		q.reserved--
	}
	q.Unlock()
	if c != nil && !queued {
		c.Abort()
	}
}
