package softib

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/cm"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

type activeQP struct {
	*qp
	dialed bool
	class  qos.Class
}

// NewQP implements verbs.Provider.
func (pr *Provider) NewQP(ctx context.Context, path provider.Path, cfg verbs.QPConfig) (verbs.ActiveQP, error) {
	var (
		p     *port
		q     *qp
		route Route
		mtu   int
	)
	err := cfg.Trace.Run(verbs.StageAddress, func() (err error) {
		if !path.Local.IsValid() {
			found, err := pr.network.Route(ctx, verbs.Query{Remote: path.Remote, Class: cfg.Class})
			if err != nil {
				return err
			}
			path.Local = found.Local
		}
		p, err = pr.hold(path.Local)
		if errors.Is(err, verbs.ErrNoDevice) && !errors.Is(err, ErrTaken) {
			return fmt.Errorf("%w: %w", verbs.ErrStalePath, err)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	defer p.release()

	err = cfg.Trace.Run(verbs.StageRoute, func() (err error) {
		route, mtu, err = p.resolve(ctx, path, cfg.Options)
		return err
	})
	if err != nil {
		return nil, err
	}

	err = cfg.Trace.Run(verbs.StageQP, func() (err error) {
		p.lock()
		defer p.unlock()
		path.Provider = pr
		if q, err = p.newQP(cfg, path); err == nil {
			q.follow(route, mtu)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return &activeQP{qp: q, class: cfg.Class}, nil
}

// resolve makes one attempt to find the route of a path, and its MTU.
func (p *port) resolve(ctx context.Context, path provider.Path, o verbs.Options) (Route, int, error) {
	if err := ctx.Err(); err != nil {
		return Route{}, 0, err
	}
	timeout := o.Timers.Derive(o.Timeout()).CM.ResolveTimeout
	attempt, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	route, err := p.link.Resolve(attempt, path, o.Class)
	if err != nil {
		if ctx.Err() == nil && errors.Is(err, context.DeadlineExceeded) {
			err = verbs.Transient(fmt.Errorf("%w: no route to %v after %v", verbs.ErrUnreachable, path.Remote.Addr(), timeout))
		}
		return Route{}, 0, err
	}
	mtu := p.mtu(route)
	if mtu == 0 {
		return Route{}, 0, fmt.Errorf("%w: no route to %v with an MTU of at least %d", verbs.ErrUnreachable, path.Remote.Addr(), ib.MinMTU)
	}
	if path.MTU.Known() {
		mtu = min(mtu, cmp.Or(ib.FitMTU(path.MTU.Value), mtu))
	}
	return route, mtu, nil
}

// recheck is for a path whose peer may have moved without the subnet's saying so.
func (p *port) recheck(path provider.Path, class qos.Class) {
	if link, ok := p.link.(InfiniBandPort); ok {
		link.Recheck(path, class)
	}
}

// follow gives a dialing queue pair its route.
func (q *qp) follow(route Route, mtu int) {
	q.route, q.mtu = route, mtu
	path := &q.info.Path
	if path.InfiniBand == nil && q.port.infiniBand() { // The caller left it to routing.
		found := q.port.link.Describe(route)
		path.InfiniBand, path.Components, path.Bandwidth = found.InfiniBand, found.Components, found.Bandwidth
	}
	if record := path.InfiniBand; record != nil {
		q.pkey = cmp.Or(record.PartitionKey, q.pkey)
		q.info.SuggestedAckTimeout = qos.Timeout(qos.AckExponent(record.PacketLifetime))
	}
	if path.FlowLabel != 0 && route.FlowLabel != path.FlowLabel {
		q.info.Unapplied = append(q.info.Unapplied,
			fmt.Sprintf("Path.FlowLabel: %#x cannot be put on the wire from %v", path.FlowLabel, q.port.addr))
	}
}

// offer returns what this end says in the handshake.
func (q *qp) offer(params verbs.Params) cm.Params {
	t := q.timers.inForce.QP
	return cm.Params{
		QPN: q.qpn, PSN: uint32(q.port.cfg.Rand()) & ib.Mask24, Data: params.PrivateData,
		InitiatorDepth: uint8(min(max(params.InitiatorDepth, 0), maxReadDepth)),
		ResponderDepth: uint8(min(max(params.ResponderDepth, 0), maxReadDepth)),
		RNRRetries:     uint8(max(t.RNRRetries, 0)), Retries: uint8(max(t.Retries, 0)), AckTimeout: qos.Exponent(t.AckTimeout),
	}
}

func peerParams(c *cm.Conn) verbs.Params {
	return verbs.Params{
		PrivateData: c.Peer.Data, InitiatorDepth: int(c.Peer.InitiatorDepth), ResponderDepth: int(c.Peer.ResponderDepth),
	}
}

// handle is the connection manager's handler, once the transport has started.
func (q *qp) handle(err error) {
	if err != nil {
		// Kin say in their DREQ how far they got, in case the last ACK is lost.
		if words := q.conn.PeerDisconnectData; len(words) >= 4 && q.peer != nil && q.peer.key.kin() {
			q.rc.MarkDelivered(q.port.now, binary.BigEndian.Uint32(words))
		}
		q.fail(err)
		return
	}
	q.established = true
	q.port.watch(q)
	q.port.touch(q)
}

// A handshake is the wait of Connect or Accept, which hold the lock.
type handshake struct {
	ctx   context.Context
	q     *qp
	timer *time.Timer
}

func (q *qp) beginHandshake(ctx context.Context) handshake {
	q.opening = make(chan struct{}, 1)
	return handshake{ctx, q, time.NewTimer(q.timers.handshake)}
}

func (h handshake) end() {
	h.timer.Stop()
	h.q.opening = nil
}

// until waits for done, or else for the queue pair to fail, which it does when
// time is up.
func (h handshake) until(done func() bool) error {
	q, p := h.q, h.q.port
	for opening := q.opening; !done(); {
		if err := q.rc.Err(); err != nil {
			return err
		}
		p.crowd()
		p.unlock()
		var err error
		select {
		case <-opening:
		case <-h.ctx.Done():
			err = h.ctx.Err()
		case <-h.timer.C:
			err = fmt.Errorf("%w: the handshake did not finish in %v", verbs.ErrUnreachable, q.timers.handshake)
		}
		if p.lock(); err != nil {
			q.fail(err)
			return q.rc.Err()
		}
	}
	return nil
}

func (q *activeQP) Connect(ctx context.Context, params verbs.Params) (answer verbs.Params, err error) {
	err = q.trace.Run(verbs.StageConnect, func() error {
		p := q.port
		p.lock()
		defer p.unlock()
		if q.dialed {
			return errors.New("the queue pair has been connected before")
		}
		if err := cmp.Or(q.rc.Err(), ctx.Err()); err != nil {
			return err
		}
		q.dialed = true
		h := q.beginHandshake(ctx)
		defer h.end()
		if answer, err = q.request(h, q.offer(params)); err == nil {
			err = h.tryMTU(false)
		}
		if err != nil {
			q.fail(err)
		}
		return err
	})
	if errors.Is(err, verbs.ErrUnreachable) || errors.Is(err, context.DeadlineExceeded) {
		q.port.recheck(q.Info().Path, q.class)
	}
	return answer, err
}

// request asks for a connection, at ever smaller MTUs if the peer insists.
func (q *activeQP) request(h handshake, own cm.Params) (verbs.Params, error) {
	p := q.port
	for {
		var (
			answer  verbs.Params
			tooWide *cm.MTUError
			err     error
		)
		q.conn, err = p.cm.Connect(p.time(), cm.Dial{
			Local: netip.AddrPortFrom(p.addr, 0), Remote: q.info.Path.Remote, Route: p.toCM(q.route, q.pkey),
			MTU: q.mtu, Timers: q.timers.inForce.CM, Params: own,
		}, func(err error) {
			if err == nil {
				answer = peerParams(q.conn)
				q.start(own)
			} else if q.mtu > ib.MinMTU && errors.As(err, &tooWide) {
				p.touch(q.qp)
				return
			}
			q.handle(err)
		})
		if err == nil {
			err = h.until(func() bool { return q.established || tooWide != nil && q.rc.Err() == nil })
		}
		if err != nil || q.established {
			return answer, err
		}
		q.mtu = cmp.Or(tooWide.Supported, q.mtu/2)
	}
}
