package softib

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/cm"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

type listener struct {
	provider *Provider
	port     *port
	cm       *cm.Listener
	arrived  chan struct{}
	done     chan struct{}
	closed   bool
}

// Listen implements verbs.Provider.
func (pr *Provider) Listen(addr netip.AddrPort, cfg verbs.ListenConfig) (verbs.Listener, error) {
	l := &listener{provider: pr, arrived: make(chan struct{}, 1), done: make(chan struct{})}
	err := pr.bind(addr, cfg.Options, func(p *port) (err error) {
		l.port = p
		l.cm, err = p.cm.Listen(addr, cfg.Backlog, func() { signal(l.arrived) })
		return err
	})
	if err != nil {
		return nil, err
	}
	return l, nil
}

// bind calls attach on the locked port of addr, which stays held if it succeeds.
func (pr *Provider) bind(addr netip.AddrPort, o verbs.Options, attach func(*port) error) error {
	return o.Trace.Run(verbs.StageBind, func() error {
		if _, err := newTimers(o); err != nil {
			return err
		}
		p, err := pr.hold(addr.Addr())
		if err != nil {
			return err
		}
		p.lock()
		defer p.unlock()
		if err = attach(p); err != nil {
			p.users--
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
	signal(l.arrived) // in case this call took another's token
	return nil, ctx.Err()
}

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
		signal(l.arrived)
	}
	p.users++
	return &request{provider: l.provider, port: p, conn: c}, nil
}

func (l *listener) Close() error {
	p := l.port
	p.lock()
	defer p.unlock()
	if !l.closed {
		l.closed = true
		close(l.done)
		l.cm.Close(p.time())
		p.users--
	}
	return nil
}

// A request holds its port until it is answered.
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
		p, c := r.port, r.conn
		route := fromCM(c.Route)
		// Linux gives each connection a flow label of its own. Following it would
		// mean a keepalive, and on UDP a socket, for each.
		if !(peerKey{guid: c.PeerGUID()}).kin() {
			route.FlowLabel = 0
		}
		path := p.link.Describe(route)
		path.Provider, path.FlowLabel = r.provider, route.FlowLabel

		p.lock()
		defer p.unlock()
		if r.answered {
			return errAnswered
		}
		if q, err = p.newQP(cfg, path); err != nil {
			return err
		}
		r.qp, q.route, q.pkey = q, route, cmp.Or(c.Route.PKey, q.pkey)
		q.info.SuggestedAckTimeout = qos.Timeout(c.Peer.AckTimeout)
		q.takeClass(cfg.Class)
		return nil
	})
	if err != nil {
		return nil, err
	}
	return q, nil
}

// takeClass gives an accepting queue pair its own class, if it has one, in place
// of the dialer's.
func (q *qp) takeClass(class qos.Class) {
	q.info.PeerClass, _ = qos.NewClass(int(q.route.TrafficClass>>2), 0) // six bits are in range
	switch {
	case class == qos.DefaultClass:
	case q.port.infiniBand() && class.QoSClass() == 0: // A DSCP alone, such as the dialer's, asks nothing here.
	case q.port.infiniBand():
		q.info.ClassApplied = false
		q.info.Unapplied = append(q.info.Unapplied, "Class: on InfiniBand the dialer's path sets the service level both ways")
	default:
		q.route.TrafficClass = class.TrafficClass()
	}
}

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
		p.users--

		c, own := r.conn, q.offer(params)
		own.InitiatorDepth = min(own.InitiatorDepth, c.Peer.ResponderDepth)
		own.ResponderDepth = min(own.ResponderDepth, c.Peer.InitiatorDepth)
		q.conn = c
		err := cmp.Or(q.rc.Err(), ctx.Err())
		if err == nil {
			c.Route.TrafficClass = q.route.TrafficClass
			err = c.Accept(p.time(), own, q.timers.inForce.CM, q.handle)
		}
		if err != nil {
			q.fail(err)
			return err
		}
		q.start(own)
		h := q.beginHandshake(ctx)
		defer h.end()
		// Kin try the MTU when they dial.
		if err = h.until(func() bool { return q.established }); err == nil && q.peer != nil && !q.peer.key.kin() {
			err = h.tryMTU(true)
		}
		if err != nil {
			q.fail(err)
		}
		return err
	})
}

func (r *request) Reject(privateData []byte) error {
	p := r.port
	p.lock()
	defer p.unlock()
	if r.answered {
		return nil
	}
	if err := r.conn.Reject(p.time(), privateData); err != nil {
		return err
	}
	r.answered = true
	p.users--
	return nil
}
