package datagram

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backoff"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	handshakegate "github.com/rdmaconn/rdmaconn/internal/verbs/gate"
	"github.com/rdmaconn/rdmaconn/provider"
)

// A handshakeRole says which end asked for a link.
type handshakeRole uint8

const (
	asAcceptor handshakeRole = iota
	asDialer
)

// A handshakeFunc dials or accepts the stream of a link. Its stream is counted in
// Counters.Connections.
type handshakeFunc func(context.Context) (*stream.Conn, error)

// linkOptions returns the options of a link. It gets three quarters of the failure
// timeout, which leaves a quarter for finding the peer again.
func (t *Table) linkOptions() verbs.Options {
	o := t.cfg.Options
	o.FailureTimeout = o.Timeout() - o.Timeout()/4
	return o
}

// linkConfig returns the settings of a stream to the given instance of a peer.
func (s *Socket) linkConfig(peerInstance uint32) stream.Config {
	return stream.Config{
		Options:   s.table.linkOptions(),
		MaxWindow: s.table.cfg.MaxWindow,
		// The peer's port may since have been taken by a stream listener, which does
		// not pass a connection that is marked as a probe to its application.
		Probe: true,
		// A write after the peer has closed must fail, so that it is sent another way.
		NoPostCloseWrite: true,
		Extension:        token{port: s.own.port, from: s.own.instance, to: peerInstance}.extension(),
	}
}

// openCounted calls open if MaxConnections allows another stream, and counts the
// stream from before the call. It takes t.mu.
func (t *Table) openCounted(open func() (*stream.Conn, error)) (*stream.Conn, error) {
	t.mu.Lock()
	hasRoom := t.counters.Connections < t.cfg.MaxConnections
	if hasRoom {
		t.counters.Connections++
	}
	t.mu.Unlock()
	if !hasRoom {
		return nil, fmt.Errorf("%w: all %d connections are in use (see MaxConnections)",
			verbs.ErrNoQueuePairs, t.cfg.MaxConnections)
	}
	conn, err := open()
	if err != nil {
		t.uncountConnection()
	}
	return conn, err
}

// uncountConnection makes room for another stream. It takes t.mu.
func (t *Table) uncountConnection() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.counters.Connections--
}

// discard aborts a stream from openCounted that did not become a link. It takes t.mu.
func (t *Table) discard(conn *stream.Conn) {
	conn.Abort()
	t.uncountConnection()
}

// startHandshakeLocked runs a handshake for p, and cancels any earlier one. If it
// fails, onFailure is called with t.mu held.
func (t *Table) startHandshakeLocked(p *peer, role handshakeRole, handshake handshakeFunc, onFailure func(error)) {
	s := p.addr.via
	earlier := p.handshake
	p.cancelHandshake()
	p.role = role
	p.handshake = t.startTaskLocked(func(ctx context.Context, self *task) {
		if earlier != nil {
			<-earlier.done // it may hold the last queue pair
		}
		localLID := s.qp.LID()
		conn, err := handshake(ctx)

		t.mu.Lock()
		if p.handshake != self || t.closed {
			t.mu.Unlock()
			if err == nil {
				t.discard(conn)
			}
			return
		}
		defer t.mu.Unlock()
		p.handshake = nil
		if err != nil {
			onFailure(err)
			p.wake()
			return
		}
		l := t.startLinkLocked(p, conn, localLID)
		t.setLinkLocked(p, l)
	})
}

func (t *Table) startDialLocked(p *peer) {
	s := p.addr.via
	remote := netip.AddrPortFrom(p.addr.remote.Addr(), p.id.linkPort)
	instance := p.id.instance
	dial := func(ctx context.Context) (*stream.Conn, error) {
		return t.openCounted(func() (*stream.Conn, error) { return s.dial(ctx, remote, instance) })
	}
	t.startHandshakeLocked(p, asDialer, dial, func(err error) { t.dialFailedLocked(p, err) })
}

// dial connects to the instance of a peer that has advertised remote, once it is its turn.
func (s *Socket) dial(ctx context.Context, remote netip.AddrPort, instance uint32) (*stream.Conn, error) {
	timeout := s.table.linkOptions().Timeout()
	path := provider.Path{Provider: s.provider, Local: s.addr.Addr(), Remote: remote}
	turn, deadline, err := handshakegate.Await(ctx, path, handshakegate.Stream, timeout)
	if err != nil {
		return nil, noConnectionError(timeout)
	}
	conn, err := s.dialUntil(ctx, deadline, remote, instance)
	turn.Leave(err)
	return conn, err
}

func noConnectionError(timeout time.Duration) error {
	return verbs.AtStage(verbs.StageConnect,
		fmt.Errorf("%w: no connection within %v (see FailureTimeout)", verbs.ErrUnreachable, timeout))
}

// dialUntil retries failures that may be temporary, until deadline.
func (s *Socket) dialUntil(
	ctx context.Context, deadline time.Time, remote netip.AddrPort, instance uint32,
) (*stream.Conn, error) {
	cfg := s.linkConfig(instance)
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	maxWait := s.table.timing.firstRetry
	var wait time.Duration
	for ctx.Err() == nil {
		conn, err := s.dialOnce(ctx, remote, cfg)
		if err == nil {
			return checkInstance(conn, instance)
		}
		if refusal := stream.Refused(err); isShortage(refusal) {
			return nil, fmt.Errorf("the peer is %w", refusal)
		}
		if !verbs.Retryable(err) && !errors.Is(err, context.DeadlineExceeded) {
			return nil, s.handleError(err)
		}
		wait = backoff.Next(wait, maxWait/16, maxWait)
		_ = backoff.Sleep(ctx, jitter(wait)) // the loop checks ctx
	}
	return nil, noConnectionError(cfg.Timeout())
}

func (s *Socket) dialOnce(ctx context.Context, remote netip.AddrPort, cfg stream.Config) (*stream.Conn, error) {
	path, err := s.provider.Route(ctx, verbs.Query{Local: s.addr.Addr(), Remote: remote, Class: cfg.Class})
	if err != nil {
		return nil, err
	}
	return stream.Dial(ctx, s.provider, path, cfg)
}

// checkInstance returns conn if the expected instance has accepted it. Otherwise
// the port has passed to another program, and it aborts conn.
func checkInstance(conn *stream.Conn, instance uint32) (*stream.Conn, error) {
	theirs, ok := parseToken(conn.Peer().Extension)
	if !ok || theirs.from != instance {
		conn.Abort()
		return nil, verbs.AtStage(verbs.StageConnect, &verbs.RejectError{Reason: verbs.RejectNoListener})
	}
	return conn, nil
}

// acceptLinks answers connection requests until the socket ends.
func (s *Socket) acceptLinks() {
	for {
		req, err := s.listener.Next(s.ctx)
		if err != nil {
			s.fail(s.handleError(err))
			return
		}
		if err := s.startAccept(req); err != nil {
			_ = req.Reject(stream.Refusal(err)) // if this fails, the dialer times out
		}
	}
}

// startAccept starts to accept a request, or returns the reason for refusing it.
func (s *Socket) startAccept(req verbs.Request) error {
	hello, err := stream.ParseHello(req.Params().PrivateData)
	if err != nil {
		return err
	}
	t := s.table
	_, from := req.Addrs()
	theirs, ok := parseToken(hello.Extension)
	remote := s.peerAddrPort(from.Addr(), theirs.port)
	if !ok || theirs.to != s.own.instance || !t.Admits(remote) {
		return verbs.ErrProtocol
	}
	accept := func(ctx context.Context) (*stream.Conn, error) { return s.accept(ctx, req, hello, theirs.from) }

	t.mu.Lock()
	defer t.mu.Unlock()
	p := t.inboundEntryLocked(s, remote)
	switch {
	case t.closed || s.closed:
		return verbs.ErrProtocol
	case p == nil:
		err := fmt.Errorf("%w: the table is full (see MaxPeers)", verbs.ErrNoQueuePairs)
		t.emitLocked(Shortage, &peer{addr: &Addr{network: t.cfg.Network, remote: remote, via: s}}, err)
		return err
	case theirs.from == s.own.instance:
		t.acceptFromSelfLocked(p, accept)
		return nil
	case theirs.from != p.id.instance:
		t.requestedByLocked(p, advert{port: theirs.port, instance: theirs.from})
	case p.handshake != nil && p.role == asDialer && s.own.instance < theirs.from:
		// Both ends are dialing, and the request from the lower instance wins.
		return stream.ErrBacklog
	}
	t.startHandshakeLocked(p, asAcceptor, accept, func(err error) { t.acceptFailedLocked(p, err) })
	return nil
}

// accept accepts req, or rejects it if that fails.
func (s *Socket) accept(ctx context.Context, req verbs.Request, hello stream.Hello, from uint32) (*stream.Conn, error) {
	if err := ctx.Err(); err != nil {
		// Requests can arrive faster than queue pairs are made, so none is made for a
		// request that has been cancelled.
		_ = req.Reject(stream.Refusal(stream.ErrBacklog)) // the dialer tries again in any case
		return nil, err
	}
	cfg := s.linkConfig(from)
	cfg.Class = hello.ClassFor(cfg.Class)
	conn, err := s.table.openCounted(func() (*stream.Conn, error) { return stream.Accept(ctx, req, hello, cfg) })
	if err != nil {
		_ = req.Reject(stream.Refusal(err)) // this fails if Accept has already answered
	}
	return conn, err
}

func (t *Table) acceptFailedLocked(p *peer, err error) {
	if isShortage(err) {
		t.emitLocked(Shortage, p, err)
	}
	if p.fellBack && t.cfg.Policy == Recover {
		// Accepting may have cancelled this end's own attempt to recover.
		t.scheduleRecoveryLocked(p, max(time.Until(p.redialAt), t.timing.firstRetry))
	}
}

// acceptFromSelfLocked accepts a socket's connection to itself. This end of the
// connection only reads, and the dialing end becomes the link of p.
func (t *Table) acceptFromSelfLocked(p *peer, accept handshakeFunc) {
	t.startTaskLocked(func(ctx context.Context, _ *task) {
		conn, err := accept(ctx)
		if err != nil {
			return // the dialing end reports it
		}
		t.mu.Lock()
		closed := t.closed
		if !closed {
			t.startLinkLocked(p, conn, 0)
		}
		t.mu.Unlock()
		if closed {
			t.discard(conn)
		}
	})
}
