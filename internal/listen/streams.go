package listen

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
	"github.com/rdmaconn/rdmaconn/internal/protocol/probe"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/protocol/upgrade"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/liveness"
)

// errNotAStream refuses a probe that package probe did not recognize. No
// application should accept one.
var errNotAStream = fmt.Errorf("%w: the request is not for a stream", verbs.ErrProtocol)

// An Aborter is a connection that can be dropped without waiting for its peer.
type Aborter interface{ Abort() }

// A StreamListener accepts byte streams, as connections of its user's type C. As
// with TCP, a handshake completes before Accept, and never makes Accept fail.
type StreamListener[C Aborter] struct {
	config Config
	wrap   func(dial.Conn, dial.Outcome) C
	binder *Binder[verbs.Listener]
	queue  *acceptQueue[C]
	// creating holds one value for each queue pair that is being made for a new stream.
	creating chan struct{}
	// multipaths lists the multipath connections that further subflows may join.
	multipaths multipath.Table
	// uncommitted holds the streams whose dialers have yet to say that they won the race.
	uncommitted liveness.Confirmations
	// offers holds the offers of an upgrade that dialers may still claim.
	offers upgrade.Table

	// ctx bounds the handshakes of new connections, and ends with StopAccepting or Close.
	ctx    context.Context
	cancel context.CancelFunc
	// joinCtx bounds the handshakes of joins, and ends with Close.
	joinCtx      context.Context
	cancelJoins  context.CancelFunc
	handshakes   sync.WaitGroup
	closed       atomic.Bool
	draining     atomic.Bool
	closeTCPOnce sync.Once
	// sharesTCP means that the TCP socket has been adopted or passed on.
	sharesTCP atomic.Bool
}

// Streams binds cfg.Addr for byte streams. It calls wrap as each handshake
// completes, with the options in force, and queues the result for Accept.
func Streams[C Aborter](cfg Config, wrap func(dial.Conn, dial.Outcome) C) (*StreamListener[C], error) {
	l := &StreamListener[C]{
		config:   cfg,
		wrap:     wrap,
		queue:    newAcceptQueue[C](cfg.Backlog),
		creating: make(chan struct{}, maxCreating),
	}
	l.sharesTCP.Store(cfg.TCP.Adopted != nil)
	l.joinCtx, l.cancelJoins = context.WithCancel(context.Background())
	l.ctx, l.cancel = context.WithCancel(l.joinCtx)
	l.config.onShortage = l.queue.reportShortage
	l.config.tcpUser = l
	binder, err := Requests(l.config, l.handle)
	if err != nil {
		l.cancelJoins()
		return nil, err
	}
	l.binder = binder
	return l, nil
}

// Accept waits for a connection. It fails only with net.ErrClosed, with os.ErrDeadlineExceeded,
// with a temporary error while no descriptor is free, or as an adopted listener has.
func (l *StreamListener[C]) Accept() (C, error) { return l.queue.pop(context.Background()) }

// SetDeadline makes Accept fail from t on, or never if t is zero.
func (l *StreamListener[C]) SetDeadline(t time.Time) error { return l.queue.setDeadline(t) }

// Addr is [Binder.Addr].
func (l *StreamListener[C]) Addr() netip.AddrPort { return l.binder.Addr() }

// Bindings is [Binder.Bindings], with one more for plain TCP if that is served.
func (l *StreamListener[C]) Bindings() []dial.Attempt { return l.config.withPlain(l.binder.Bindings()) }

// Identity returns what a listener that answers probes tells them: the number by which paths
// to it are known, and its addresses. The caller must not change those.
func (l *StreamListener[C]) Identity() (id uint64, addrs []probe.Address) { return l.binder.identity() }

// handle refuses req or starts its handshake. It never waits for the peer.
func (l *StreamListener[C]) handle(_ context.Context, p verbs.Provider, req verbs.Request) {
	if l.config.Divert != nil && l.config.Divert(p, req) {
		return
	}
	_, remote := req.Addrs()
	began, timeout := verbs.HandshakeBegan(req), l.config.Options.Timeout()
	hello, err := stream.ParseHello(req.Params().PrivateData)
	parent, done := l.joinCtx, func() {}
	switch {
	case err != nil, multipath.Joins(hello.Extension):
	case l.draining.Load() || !l.queue.expect():
		err = stream.ErrDraining
	default:
		parent, done = l.ctx, l.queue.endExpecting
	}
	// One deadline bounds all steps of the handshake.
	ctx, cancel := liveness.WithHandshakeDeadline(parent, remote.Addr(), began, timeout)
	var handshake func() error
	if err == nil {
		handshake, err = l.admit(ctx, p, l.config.waiting(ctx, p, req, began), hello)
	}
	if err != nil {
		cancel()
		done()
		refuse(req, err)
		l.config.reportFailure(p, remote, err)
		return
	}
	l.handshakes.Go(func() {
		defer done()
		defer cancel()
		err := handshake()
		if err == nil {
			return
		}
		if errors.Is(err, context.DeadlineExceeded) {
			err = fmt.Errorf("%w: it did not finish the handshake within %v", verbs.ErrPeerLost, timeout)
		}
		l.config.reportFailure(p, remote, err)
	})
}

// admit returns the function that completes req's handshake, which the caller must
// run, or the reason to refuse req.
func (l *StreamListener[C]) admit(
	ctx context.Context, p verbs.Provider, req *waitingRequest, hello stream.Hello,
) (handshake func() error, err error) {
	if hello.Probe {
		return nil, errNotAStream
	}
	r := &streamRequest{Request: req, hello: hello, config: l.config.streamConfig(), began: req.began}
	r.config.Class = hello.ClassFor(r.config.Class)

	if multipath.Joins(hello.Extension) {
		// A subflow needs no place in the backlog, and does not wait behind new streams.
		// If it did, the connections of a busy listener could not replace their standby paths.
		join, err := l.multipaths.Admit(hello.Extension)
		if err != nil {
			return nil, err
		}
		return func() error { return join.Finish(ctx, r.acceptSubflow) }, nil
	}
	asked, wantsOffer := upgrade.ParseRequest(hello.Extension)
	wantsOffer = wantsOffer && l.config.Upgrade && p.Traits().OverTCP
	if l.config.TCP.excludes(p) && !wantsOffer {
		return nil, l.config.exclusion()
	}
	if hello.Extension.Claim {
		if err := l.admitClaim(r); err != nil {
			return nil, err
		}
	}
	req.creating = l.creating
	if l.queue.reserve() {
		if wantsOffer {
			return func() error { return l.acceptWithOffer(ctx, p, r, asked) }, nil
		}
		return func() error { return l.acceptAndQueue(ctx, p, r) }, nil
	}
	dialerRetries := hello.Extended()
	if dialerRetries || !l.queue.joinOverflow() {
		return nil, stream.ErrBacklog
	}
	return func() error {
		if !l.queue.awaitPlace(ctx, r.config.Timeout()) {
			refuse(req, stream.ErrBacklog)
			return stream.ErrBacklog
		}
		return l.acceptAndQueue(ctx, p, r)
	}, nil
}

// acceptAndQueue completes the handshake of a new connection, for which a place in
// the queue has been reserved.
func (l *StreamListener[C]) acceptAndQueue(ctx context.Context, p verbs.Provider, r *streamRequest) error {
	local, remote := r.Addrs()
	r.config.Trace = l.config.Tracer.Stages(p, remote)
	var conn dial.Conn
	var err error
	if multipath.Offers(r.hello.Extension) {
		cfg := multipath.Config{
			Timeout:   r.config.Timeout(),
			MaxWindow: r.config.MaxWindow,
			Notify:    l.config.Tracer.PathEvents(),
		}
		if r.claimed != nil {
			cfg.Local, cfg.Remote = r.claimed.Local, r.claimed.Remote
		}
		// Accept has its own timeout, which allows for joins that wait their turn at the dialer.
		conn.Multi, err = l.multipaths.Accept(l.ctx, r.hello.Extension, local, remote, r.acceptSubflow, cfg)
	} else {
		conn.Single, err = l.acceptSingle(ctx, r)
	}
	if err == nil && r.claimed != nil {
		err = takeOffer(r.claimed, &conn)
	}
	if err != nil {
		l.queue.release()
		return err
	}
	l.enqueue(conn, r)
	return nil
}

// enqueue gives conn the place in the queue that has been reserved for it.
func (l *StreamListener[C]) enqueue(conn dial.Conn, r *streamRequest) {
	c := l.wrap(conn, dial.Outcome{Options: r.config.Options, NotUpgraded: r.notUpgraded})
	if !l.queue.push(c) {
		c.Abort()
	}
}

// acceptSingle accepts a stream over one path. If the dialer is racing several
// attempts, it also waits to hear that this one won.
func (l *StreamListener[C]) acceptSingle(ctx context.Context, r *streamRequest) (*stream.Conn, error) {
	s, err := stream.Accept(ctx, r.Request, r.hello, r.config)
	if err != nil || !r.hello.Racing {
		return s, err
	}
	_, remote := r.Addrs()
	commitCtx, endWait := l.uncommitted.Begin(l.ctx, remote.Addr(), r.began, r.config.Timeout())
	err = s.AwaitCommit(commitCtx)
	endWait(err == nil)
	if err != nil {
		s.Abort()
		return nil, err
	}
	return s, nil
}

// A streamRequest is a request whose private data has been parsed.
type streamRequest struct {
	verbs.Request
	hello  stream.Hello
	config stream.Config
	began  time.Time
	// claimed, if not nil, is the offer of an upgrade that the request claims.
	claimed *upgrade.Entry
	// notUpgraded is for a request that asks for an upgrade, in case it is kept.
	notUpgraded string
}

// acceptSubflow is a multipath.AcceptFunc. It accepts one path of a multipath
// connection, and sends reply in the handshake.
func (r *streamRequest) acceptSubflow(ctx context.Context, reply stream.Extension) (*stream.Conn, error) {
	if err := ctx.Err(); err != nil {
		refuse(r.Request, stream.ErrBacklog)
		return nil, err
	}
	cfg := r.config
	cfg.Extension = reply
	cfg.Extension.Claim = r.claimed != nil
	return stream.Accept(ctx, r.Request, r.hello, cfg)
}
