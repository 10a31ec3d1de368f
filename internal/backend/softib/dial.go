package softib

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib/cm"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// An activeQP implements verbs.ActiveQP. It is the dialing end of a connection.
type activeQP struct {
	*qp
	dialed bool // Connect has begun a handshake; guarded by port.mu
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
		p, err = pr.acquirePort(path.Local)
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
		q, err = p.newQPLocked(cfg, path)
		if err != nil {
			return err
		}
		q.setRouteLocked(route, mtu)
		return nil
	})
	if err != nil {
		return nil, err
	}
	return &activeQP{qp: q, class: cfg.Class}, nil
}

// resolve makes one attempt to find the route of a path, and its MTU. It may block, so
// the caller must not hold p.mu.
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
			err = fmt.Errorf("%w: no route to %v after %v", verbs.ErrUnreachable, path.Remote.Addr(), timeout)
			err = verbs.Transient(err)
		}
		return Route{}, 0, err
	}
	mtu := p.routeMTU(route)
	if mtu == 0 {
		err = fmt.Errorf("%w: no route to %v with an MTU of at least %d",
			verbs.ErrUnreachable, path.Remote.Addr(), ib.MinMTU)
		return Route{}, 0, withCause(err, p.causeOfSilence(route, 0))
	}
	if path.MTU.Known() {
		mtu = min(mtu, cmp.Or(ib.FitMTU(path.MTU.Value), mtu))
	}
	return route, mtu, nil
}

// invalidateRoute makes the next resolve of path ask the subnet again. A peer may have
// moved without any notice from the subnet manager.
func (p *port) invalidateRoute(path provider.Path, class qos.Class) {
	if link, ok := p.link.(InfiniBandPort); ok {
		link.Recheck(path, class)
	}
}

// setRouteLocked gives a dialing queue pair its route.
func (q *qp) setRouteLocked(route Route, mtu int) {
	q.route = route
	q.mtu = mtu
	path := &q.info.Path
	if path.InfiniBand == nil && q.port.isInfiniBand() {
		// The caller gave only addresses, so report the path that Resolve chose.
		found := q.port.link.Describe(route)
		path.InfiniBand = found.InfiniBand
		path.Components = found.Components
		path.Bandwidth = found.Bandwidth
	}
	if record := path.InfiniBand; record != nil {
		q.pkey = cmp.Or(record.PartitionKey, q.pkey)
		q.info.SuggestedAckTimeout = qos.Timeout(qos.AckExponent(record.PacketLifetime))
	}
	if path.FlowLabel != 0 && route.FlowLabel != path.FlowLabel {
		note := fmt.Sprintf("Path.FlowLabel: %#x cannot be put on the wire from %v", path.FlowLabel, q.port.addr)
		if !q.port.isInfiniBand() {
			note += fmt.Sprintf(", since UDP port %d is taken or no descriptor is free", ib.SourcePort(path.FlowLabel))
		}
		q.info.Unapplied = append(q.info.Unapplied, note)
	}
}

// Connect releases port.mu whenever it waits for the peer.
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
		h := q.beginHandshakeLocked(ctx)
		defer h.endLocked()
		answer, err = q.requestLocked(h, q.localParams(params))
		if err == nil {
			err = h.verifyMTULocked()
		}
		if err != nil {
			q.failLocked(err)
			return p.diagnoseHandshake(ctx, q.route, err, p.now-q.handshakeAt)
		}
		return nil
	})
	gaveUp := err != nil && errors.Is(context.Cause(ctx), verbs.ErrUnreachable)
	if errors.Is(err, verbs.ErrUnreachable) || errors.Is(err, context.DeadlineExceeded) || gaveUp {
		q.port.invalidateRoute(q.Info().Path, q.class)
	}
	return answer, err
}

// requestLocked asks for a connection, and asks again with a smaller MTU each time that
// the peer rejects the MTU. It releases port.mu while it waits for the answer.
func (q *activeQP) requestLocked(h handshake, local cm.Params) (verbs.Params, error) {
	p := q.port
	for {
		var (
			answer verbs.Params
			mtuErr *cm.MTUError
			err    error
		)
		dial := cm.Dial{
			Local:  netip.AddrPortFrom(p.addr, 0),
			Remote: q.info.Path.Remote,
			Route:  p.toCMRoute(q.route, q.pkey),
			MTU:    q.mtu,
			Timers: q.timers.effective.CM,
			Params: local,
		}
		q.conn, err = p.cm.Connect(p.timeLocked(), dial, func(err error) {
			if err == nil {
				answer = peerParams(q.conn)
				q.startTransportLocked(local)
			} else if q.mtu > ib.MinMTU && errors.As(err, &mtuErr) {
				p.markDirtyLocked(q.qp) // This wakes the wait below without failing the queue pair.
				return
			}
			q.onCMEventLocked(err)
		})
		if err == nil {
			err = h.waitLocked(func() bool { return q.established || (mtuErr != nil && q.rc.Err() == nil) })
		}
		if err != nil || q.established {
			return answer, err
		}
		q.mtu = cmp.Or(mtuErr.Supported, q.mtu/2)
	}
}
