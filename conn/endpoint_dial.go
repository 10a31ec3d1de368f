package conn

import (
	"context"
	"errors"
	"fmt"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

var errEndpointPaths = fmt.Errorf("%w: an endpoint has one path, so it cannot survive a failure or use paths together; "+
	"dial one endpoint on each path", errors.ErrUnsupported)

// DialEndpoint connects an [Endpoint] to address. Networks, addresses, timers
// and errors are as for [Dialer.DialContext]. If the peer's application refuses,
// the [RejectError] has its private data.
//
// Providers and addresses are tried one at a time, since the peer would take each
// attempt for a connection. Paths may offer alternatives, but not ask for several
// at once. A service rate caps the bytes that this end sends and writes, and
// those that it reads.
func (d *Dialer) DialEndpoint(ctx context.Context, network, address string, cfg EndpointConfig) (*Endpoint, error) {
	if err := cfg.validate(); err != nil {
		return nil, opError("dial", network, nil, nil, err)
	}
	dl, err := d.prepare(ctx, network, address)
	if err != nil {
		return nil, dl.fail(err)
	}
	var reply verbs.Params
	open := func(ctx context.Context, p verbs.Provider, path provider.Path, o verbs.Options) (*Endpoint, error) {
		limit := p.Traits().MaxConnectData
		if err := verbs.CheckSize(privateDataName, len(cfg.PrivateData), limit); err != nil {
			return nil, err
		}
		qp, err := p.NewQP(ctx, path, cfg.qpConfig(o))
		if err != nil {
			return nil, verbs.AtStage(StageQP, err)
		}
		e := newEndpoint(network, qp, cfg)
		params, err := e.prepare(o.Trace, limit)
		if err == nil {
			reply, err = qp.Connect(ctx, params)
			err = verbs.AtStage(StageConnect, err)
		}
		if err != nil {
			e.Abort()
			return nil, err
		}
		return e, nil
	}
	e, err := withFreshPaths(ctx, dl, address, func(ctx context.Context) (*Endpoint, error) {
		if dl.plan.Together || dl.plan.Survive != "" {
			return nil, verbs.AtStage(StagePaths, errEndpointPaths)
		}
		return inTurn(ctx, dl, open)
	})
	if err != nil {
		return nil, dl.fail(err)
	}
	e.start(dl.origin(), reply.PrivateData, dl.plan.ServiceRate)
	process.opened(e, dl)
	d.Trace.connected(e.Info)
	return e, nil
}
