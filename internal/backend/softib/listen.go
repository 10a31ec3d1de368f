package softib

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/cm"
	"github.com/rdmaconn/rdmaconn/internal/base/wakeup"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A listener implements verbs.Listener. It holds a reference to its port until it is closed.
type listener struct {
	provider *Provider
	port     *port
	cm       *cm.Listener
	arrived  chan struct{} // signalled when the backlog may have a request
	done     chan struct{} // closed by Close
	closed   bool          // guarded by port.mu
}

// Listen implements verbs.Provider.
func (pr *Provider) Listen(addr netip.AddrPort, cfg verbs.ListenConfig) (verbs.Listener, error) {
	l := &listener{provider: pr, arrived: make(chan struct{}, 1), done: make(chan struct{})}
	err := pr.bind(addr, cfg.Options, func(p *port) (err error) {
		l.port = p
		l.cm, err = p.cm.Listen(addr, cfg.Backlog, func() { wakeup.Send(l.arrived) })
		return err
	})
	if err != nil {
		return nil, err
	}
	return l, nil
}

// bind calls attach on the port of addr, with its lock held. If attach succeeds, the
// caller keeps a reference to the port.
func (pr *Provider) bind(addr netip.AddrPort, o verbs.Options, attach func(*port) error) error {
	return o.Trace.Run(verbs.StageBind, func() error {
		if _, err := newTimers(o); err != nil {
			return err
		}
		p, err := pr.acquirePort(addr.Addr())
		if err != nil {
			return err
		}
		p.lock()
		defer p.unlock()
		err = attach(p)
		if err != nil {
			p.refs--
		}
		return err
	})
}

func (l *listener) Addr() netip.AddrPort { return l.cm.Addr() }

func (l *listener) Next(ctx context.Context) (verbs.Request, error) {
	for ctx.Err() == nil {
		if r, err := l.take(); r != nil || err != nil {
			return r, err
		}
		select {
		case <-l.arrived:
		case <-l.done:
		case <-l.port.done:
		case <-ctx.Done():
		}
	}
	wakeup.Send(l.arrived) // This call may have consumed a signal that another call needs.
	return nil, ctx.Err()
}

// take returns the oldest request in the backlog, or nil if there is none.
func (l *listener) take() (verbs.Request, error) {
	p := l.port
	p.lock()
	defer p.unlock()
	if l.closed {
		return nil, net.ErrClosed
	}
	if p.err != nil {
		return nil, p.err
	}
	c := l.cm.Next()
	if c == nil {
		return nil, nil
	}
	if l.cm.Len() > 0 {
		wakeup.Send(l.arrived)
	}
	p.refs++
	return &request{provider: l.provider, port: p, conn: c}, nil
}

func (l *listener) Close() error {
	p := l.port
	p.lock()
	defer p.unlock()
	if !l.closed {
		l.closed = true
		close(l.done)
		l.cm.Close(p.timeLocked())
		p.refs--
	}
	return nil
}

// A request implements verbs.Request. It holds a reference to its port until it is
// answered. qp and answered are guarded by port.mu.
type request struct {
	provider *Provider
	port     *port
	conn     *cm.Conn
	qp       *qp
	answered bool
}

var errAnswered = errors.New("the request has been answered")

func (r *request) Addrs() (local, remote netip.AddrPort) { return r.conn.Local, r.conn.Remote }
func (r *request) Params() verbs.Params                  { return peerParams(r.conn) }

func (r *request) NewQP(cfg verbs.QPConfig) (verbs.QP, error) {
	var q *qp
	err := cfg.Trace.Run(verbs.StageQP, func() (err error) {
		p := r.port
		c := r.conn
		route := fromCMRoute(c.Route)
		// Linux gives each connection a flow label of its own. Using that label would
		// cost a keepalive for each connection, and on UDP a socket too.
		if !isOurStack(c.PeerGUID()) {
			route.FlowLabel = 0
		}
		path := p.link.Describe(route)
		path.Provider = r.provider
		path.FlowLabel = route.FlowLabel

		p.lock()
		defer p.unlock()
		if r.answered {
			return errAnswered
		}
		q, err = p.newQPLocked(cfg, path)
		if err != nil {
			return err
		}
		r.qp = q
		q.route = route
		q.pkey = cmp.Or(c.Route.PKey, q.pkey)
		q.info.SuggestedAckTimeout = qos.Timeout(c.Peer.AckTimeout)
		q.applyClassLocked(cfg.Class)
		return nil
	})
	if err != nil {
		return nil, err
	}
	return q, nil
}

// applyClassLocked makes an accepting queue pair send in the listener's class, if one is
// set. Otherwise it answers in the dialer's.
func (q *qp) applyClassLocked(class qos.Class) {
	q.info.PeerClass, _ = qos.NewClass(int(q.route.TrafficClass>>2), 0) // Any six bits are a valid DSCP.
	switch {
	case class == qos.DefaultClass:
	case q.port.isInfiniBand() && class.QoSClass() == 0:
		// A class that is only a DSCP, such as the dialer's, has no meaning on InfiniBand.
	case q.port.isInfiniBand():
		q.info.ClassApplied = false
		q.info.Unapplied = append(q.info.Unapplied,
			"Class: on InfiniBand the dialer's path sets the service level both ways")
	default:
		q.route.TrafficClass = class.TrafficClass()
	}
}

// Accept releases port.mu whenever it waits for the peer.
func (r *request) Accept(ctx context.Context, params verbs.Params) error {
	p := r.port
	p.mu.Lock()
	q := r.qp
	p.mu.Unlock()
	if q == nil {
		return errors.New("the request has no queue pair")
	}
	return q.trace.Run(verbs.StageAccept, func() error {
		p.lock()
		defer p.unlock()
		if r.answered {
			return errAnswered
		}
		if err := verbs.CheckSize("private data", len(params.PrivateData), cm.MaxAcceptData); err != nil {
			return err
		}
		r.answered = true
		p.refs--

		c := r.conn
		local := q.localParams(params)
		local.InitiatorDepth = min(local.InitiatorDepth, c.Peer.ResponderDepth)
		local.ResponderDepth = min(local.ResponderDepth, c.Peer.InitiatorDepth)
		q.conn = c
		err := cmp.Or(q.rc.Err(), ctx.Err())
		if err == nil {
			c.Route.TrafficClass = q.route.TrafficClass
			err = c.Accept(p.timeLocked(), local, q.timers.effective.CM, q.onCMEventLocked)
		}
		if err != nil {
			q.failLocked(err)
			return err
		}
		q.startTransportLocked(local)
		h := q.beginHandshakeLocked(ctx)
		defer h.endLocked()
		err = h.waitLocked(func() bool { return q.established })
		// Another rdmaconn peer probes the MTU itself when it dials.
		if err == nil && q.peer != nil && !q.peerIsOurStackLocked() {
			err = h.verifyMTULocked()
		}
		if err != nil {
			q.failLocked(err)
			return p.diagnoseHandshake(ctx, q.route, err, p.now-q.handshakeAt)
		}
		return nil
	})
}

func (r *request) Reject(privateData []byte) error {
	p := r.port
	p.lock()
	defer p.unlock()
	if r.answered {
		return nil
	}
	if err := r.conn.Reject(p.timeLocked(), privateData); err != nil {
		return err
	}
	r.answered = true
	p.refs--
	return nil
}
