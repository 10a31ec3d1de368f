package datagram

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// linkOptions leave a quarter of the failure timeout for finding the peer again.
func (t *Table) linkOptions() verbs.Options {
	o := t.cfg.Options
	o.FailureTimeout = o.Timeout() - o.Timeout()/4
	return o
}

// linkConfig marks the stream as a probe. If the port has passed to a stream
// listener, that keeps the connection from its application.
func (s *Socket) linkConfig(peerInstance uint32) stream.Config {
	return stream.Config{
		Options: s.table.linkOptions(), MaxWindow: s.table.cfg.MaxWindow, Probe: true, NoPostCloseWrite: true,
		Extension: token{port: s.own.port, from: s.own.instance, to: peerInstance}.extension(),
	}
}

// open counts a connection against the limit, and makes it.
func (t *Table) open(handshake func() (*stream.Conn, error)) (*stream.Conn, error) {
	t.mu.Lock()
	room := t.counters.Connections < t.cfg.MaxConnections
	if room {
		t.counters.Connections++
	}
	t.mu.Unlock()
	if !room {
		return nil, fmt.Errorf("%w: all %d connections are in use (see MaxConnections)", verbs.ErrNoQueuePairs, t.cfg.MaxConnections)
	}
	conn, err := handshake()
	if err != nil {
		t.discard(nil)
	}
	return conn, err
}

// discard undoes open.
func (t *Table) discard(conn *stream.Conn) {
	if conn != nil {
		conn.Abort()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.counters.Connections--
}

// startOpening runs a handshake for p in place of any other, and has failed judge
// its failure. The table is locked, also for failed.
func (t *Table) startOpening(p *peer, handshake func(context.Context) (*stream.Conn, error), failed func(error)) {
	earlier, s := p.opening, p.addr.via
	abandon(&p.opening)
	p.opening = t.start(func(ctx context.Context, k *task) {
		if earlier != nil {
			<-earlier.done // it may hold the last queue pair
		}
		lid := s.qp.LID()
		conn, err := handshake(ctx)
		t.mu.Lock()
		wanted := p.opening == k && !t.closed
		if wanted {
			if p.opening = nil; err == nil {
				t.attach(p, t.addLink(p, conn, lid))
			} else {
				failed(err)
				p.wake()
			}
		}
		t.mu.Unlock()
		if !wanted && err == nil {
			t.discard(conn)
		}
	})
}

func (t *Table) startDial(p *peer) {
	s, ip, id := p.addr.via, p.addr.remote.Addr(), p.id
	p.dialing = true
	t.startOpening(p,
		func(ctx context.Context) (*stream.Conn, error) {
			return t.open(func() (*stream.Conn, error) { return s.dial(ctx, netip.AddrPortFrom(ip, id.linkPort), id.instance) })
		},
		func(err error) { t.dialFailed(p, err) })
}

// dial connects to the instance that has advertised remote.
func (s *Socket) dial(ctx context.Context, remote netip.AddrPort, instance uint32) (*stream.Conn, error) {
	cfg := s.linkConfig(instance)
	ctx, cancel := context.WithTimeout(ctx, cfg.Timeout())
	defer cancel()
	for wait := s.table.timing.step / 16; ctx.Err() == nil; wait = min(2*wait, s.table.timing.step) {
		conn, err := s.dialOnce(ctx, remote, cfg)
		switch why := stream.Refused(err); {
		case err == nil:
			if k, ok := parseToken(conn.Peer().Extension); !ok || k.from != instance {
				conn.Abort()
				return nil, verbs.AtStage(verbs.StageConnect, &verbs.RejectError{Reason: verbs.RejectNoListener})
			}
			return conn, nil
		case isShortage(why):
			return nil, fmt.Errorf("the peer is %w", why)
		case !verbs.Retryable(err) && !errors.Is(err, context.DeadlineExceeded):
			return nil, s.explain(err)
		}
		select {
		case <-time.After(jitter(wait)):
		case <-ctx.Done():
		}
	}
	return nil, verbs.AtStage(verbs.StageConnect,
		fmt.Errorf("%w: no connection within %v (see FailureTimeout)", verbs.ErrUnreachable, cfg.Timeout()))
}

func (s *Socket) dialOnce(ctx context.Context, remote netip.AddrPort, cfg stream.Config) (*stream.Conn, error) {
	path, err := s.provider.Route(ctx, verbs.Query{Local: s.addr.Addr(), Remote: remote, Class: cfg.Class})
	if err != nil {
		return nil, err
	}
	return stream.Dial(ctx, s.provider, path, cfg)
}

// accept takes up requests until the socket ends.
func (s *Socket) accept() {
	for {
		req, err := s.listener.Next(s.ctx)
		if err != nil {
			s.fail(s.explain(err))
			return
		}
		if err := s.admit(req); err != nil {
			_ = req.Reject(stream.Refusal(err)) // the dialer gives up in any case
		}
	}
}

// admit starts to accept a request, or returns the reason for refusing it.
func (s *Socket) admit(req verbs.Request) error {
	hello, err := stream.ParseHello(req.Params().PrivateData)
	if err != nil {
		return err
	}
	t := s.table
	_, from := req.Addrs()
	k, ok := parseToken(hello.Extension)
	remote := s.name(from.Addr(), k.port)
	if !ok || k.to != s.own.instance || !t.Admits(remote) {
		return verbs.ErrProtocol
	}
	handshake := func(ctx context.Context) (*stream.Conn, error) {
		if err := ctx.Err(); err != nil {
			// Requests may come faster than queue pairs can be made.
			_ = req.Reject(stream.Refusal(stream.ErrBacklog)) // the dialer tries again in any case
			return nil, err
		}
		cfg := s.linkConfig(k.from)
		cfg.Class = hello.ClassFor(cfg.Class)
		conn, err := t.open(func() (*stream.Conn, error) { return stream.Accept(ctx, req, hello, cfg) })
		if err != nil {
			_ = req.Reject(stream.Refusal(err)) // unless Accept has answered
		}
		return conn, err
	}

	t.mu.Lock()
	defer t.mu.Unlock()
	p := t.meet(s, remote)
	switch {
	case t.closed || s.closed:
		return verbs.ErrProtocol
	case p == nil:
		err := fmt.Errorf("%w: the table is full (see MaxPeers)", verbs.ErrNoQueuePairs)
		t.emit(Shortage, &peer{addr: &Addr{network: t.cfg.Network, remote: remote, via: s}}, err)
		return err
	case k.from == s.own.instance:
		t.acceptOwn(p, handshake)
		return nil
	case p.id.instance != k.from:
		t.recognise(p, advert{port: k.port, instance: k.from})
	case p.opening != nil && p.dialing && s.own.instance < k.from:
		return stream.ErrBacklog // the requests have crossed, and the lower instance's counts
	}
	p.dialing = false
	t.startOpening(p, handshake, func(err error) {
		if isShortage(err) {
			t.emit(Shortage, p, err)
		}
		if p.fallen && t.cfg.Policy == Recover { // this may have displaced an attempt of ours
			t.scheduleRecovery(p, max(time.Until(p.redialAt), t.timing.step))
		}
	})
	return nil
}

// acceptOwn accepts a socket's connection to itself, whose other end does the sending.
func (t *Table) acceptOwn(p *peer, handshake func(context.Context) (*stream.Conn, error)) {
	t.start(func(ctx context.Context, _ *task) {
		conn, err := handshake(ctx)
		if err != nil {
			return // the dialing end reports it
		}
		t.mu.Lock()
		closed := t.closed
		if !closed {
			t.addLink(p, conn, 0)
		}
		t.mu.Unlock()
		if closed {
			t.discard(conn)
		}
	})
}
