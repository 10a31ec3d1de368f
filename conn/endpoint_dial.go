package conn

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// DialEndpoint connects an [Endpoint] to address. Networks, addresses, timers
// and errors are as for [Dialer.DialContext]. If the peer's application refuses,
// the [RejectError] has its private data. Only the network "shm" gives shared memory.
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
	ctx, cancel := d.withDeadline(ctx)
	defer cancel()
	opener := endpointOpener{network: network, config: cfg}
	e, outcome, err := dial.InTurn(ctx, d.config(network, address), opener.open)
	if err != nil {
		return nil, d.failed(network, outcome, err)
	}
	e.start(dialOrigin(outcome), opener.reply.PrivateData, outcome.ServiceRate)
	process.dialed(e.record)
	d.Trace.connected(e.Info)
	return e, nil
}

// An endpointOpener makes the attempts of one call of DialEndpoint.
type endpointOpener struct {
	network string
	config  EndpointConfig
	// requested means that an attempt has come as far as its handshake.
	requested bool
	reply     verbs.Params
}

func (o *endpointOpener) open(
	ctx context.Context, p verbs.Provider, path provider.Path, options verbs.Options,
) (*Endpoint, error) {
	limit := p.Traits().MaxConnectData
	if err := verbs.CheckSize(privateDataName, len(o.config.PrivateData), limit); err != nil {
		return nil, o.localError(p, err)
	}
	qp, err := p.NewQP(ctx, path, o.config.qpConfig(options))
	if err != nil {
		return nil, verbs.AtStage(StageQP, err)
	}
	e := newEndpoint(o.network, qp, o.config)
	params, err := e.prepare(options.Trace, limit)
	if err != nil {
		e.Abort()
		return nil, o.localError(p, err)
	}
	o.requested = true
	o.reply, err = qp.Connect(ctx, params)
	if err != nil {
		e.Abort()
		return nil, verbs.AtStage(StageConnect, verbs.ExplainOnlyLocal(verbs.ExplainBusy(err)))
	}
	return e, nil
}

// localError decides what a failure to prepare an attempt on p means for the dial. The
// next provider may not share a shortage, but the caller's mistake is no reason to try it.
func (o *endpointOpener) localError(p verbs.Provider, err error) error {
	size, tooLong := errors.AsType[*SizeError](err)
	tooLong = tooLong && size.What == privateDataName
	switch {
	case errors.Is(err, syscall.ENOMEM), errors.Is(err, ErrNoQueuePairs), errors.Is(err, ErrDeviceRemoved):
		return err
	case tooLong && o.requested:
		// A better provider carried the data, so its error is the one to report.
		return fmt.Errorf("%w can carry this: %s", ErrNoDevice, err.Error())
	case tooLong && (p.Network() == "ib" || p.Network() == "roce"):
		err = fmt.Errorf(`%w; the network "iwarp" carries more`, err)
	}
	return dial.Final(err)
}
