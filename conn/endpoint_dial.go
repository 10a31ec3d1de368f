package conn

import (
	"context"
	"errors"
	"slices"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// DialEndpoint connects an [Endpoint] to address. Networks, addresses, timers
// and errors are as for [Dialer.DialContext]. If the peer's application refuses,
// the [RejectError] has its private data.
//
// Providers and addresses are tried one at a time, because the peer would take each
// attempt for a connection. Paths may offer alternatives, but must not ask for
// several at once. A service rate limits the bytes that this end sends and writes,
// and separately those that it reads.
func (d *Dialer) DialEndpoint(ctx context.Context, network, address string, cfg EndpointConfig) (*Endpoint, error) {
	if err := cfg.validate(); err != nil {
		return nil, opError("dial", network, nil, nil, err)
	}
	if err := d.validate(); err != nil {
		return nil, d.failed(network, dial.Outcome{}, err)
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
		if err != nil {
			e.Abort()
			return nil, finalUnlessLimit(err)
		}
		reply, err = qp.Connect(ctx, params)
		if err != nil {
			e.Abort()
			return nil, verbs.AtStage(StageConnect, verbs.ExplainBusy(err))
		}
		return e, nil
	}
	e, outcome, err := dial.InTurn(ctx, d.config(network, address), open)
	if err != nil {
		return nil, d.failed(network, outcome, err)
	}
	e.start(dialOrigin(outcome), reply.PrivateData, outcome.ServiceRate)
	process.dialed(e, outcome.FellBack)
	d.Trace.connected(e.Info)
	return e, nil
}

// finalUnlessLimit makes a failure to prepare an endpoint end the dial, unless it comes
// from a limit of the device, which the next provider may not have.
func finalUnlessLimit(err error) error {
	limits := []error{syscall.ENOMEM, syscall.EMSGSIZE, ErrNoQueuePairs, ErrDeviceRemoved, errors.ErrUnsupported}
	if slices.ContainsFunc(limits, func(limit error) bool { return errors.Is(err, limit) }) {
		return err
	}
	return dial.Final(err)
}
