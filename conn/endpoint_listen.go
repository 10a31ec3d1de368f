package conn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"sync/atomic"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/listen"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// An EndpointListener receives requests to connect an [Endpoint]. It is safe for
// concurrent use.
type EndpointListener struct {
	config   ListenConfig
	network  string
	addr     net.Addr
	requests *listen.EndpointListener
	record   *record
}

// ListenEndpoint is [ListenConfig.Listen] for endpoints. Backlog bounds the
// requests that wait for [EndpointListener.Next].
func (lc *ListenConfig) ListenEndpoint(ctx context.Context, network, address string) (*EndpointListener, error) {
	l := &EndpointListener{config: *lc, network: network}
	cfg, err := lc.resolve(ctx, network, address)
	if err == nil {
		l.requests, err = listen.Endpoints(cfg)
	}
	if err != nil {
		return nil, opError("listen", network, nil, tcpAddr(cfg.Addr), publicError(err))
	}
	l.addr = tcpAddr(l.requests.Addr())
	l.record = &record{source: listenerSource{KindEndpointListener, l.requests}, local: l.addr}
	process.add(l.record)
	return l, nil
}

// Next waits for a request, which the caller must then accept or reject. It fails
// only when ctx ends or the listener is closed.
func (l *EndpointListener) Next(ctx context.Context) (*EndpointRequest, error) {
	req, err := l.requests.Next(ctx)
	if err != nil {
		if !errors.Is(err, net.ErrClosed) {
			err = &dial.ContextError{Err: err}
		}
		return nil, opError("accept", l.network, nil, l.addr, err)
	}
	local, remote := req.Addrs()
	params := req.Params()
	return &EndpointRequest{
		Provider:       req.Provider,
		Device:         verbs.DeviceOf(req.Request),
		LocalAddr:      tcpAddr(local),
		RemoteAddr:     tcpAddr(remote),
		PrivateData:    slices.Clone(params.PrivateData),
		InitiatorDepth: params.InitiatorDepth,
		ResponderDepth: params.ResponderDepth,
		listener:       l,
		request:        req,
	}, nil
}

// Addr returns the address and port listened on, a [*net.TCPAddr].
func (l *EndpointListener) Addr() net.Addr { return l.addr }

// Bindings is as [Listener.Bindings].
func (l *EndpointListener) Bindings() []Attempt { return publicAttempts(l.requests.Bindings()) }

// Close frees the port and rejects the requests that Next has not returned. Those
// that it has returned, and their endpoints, are not affected. A second Close
// fails, but it too returns only once the port is free.
func (l *EndpointListener) Close() error {
	defer process.remove(l.record)
	return opError("close", l.network, nil, l.addr, l.requests.Close())
}

// An EndpointRequest is a peer's request to connect. The first call of Accept or
// Reject answers it, even if that call fails.
type EndpointRequest struct {
	// Provider is the provider through which the request arrived.
	Provider provider.Provider
	// Device names the adapter through which it arrived, and a [Domain] that is given to
	// Accept must belong to it. It is empty on the software back ends, which share their domains.
	Device string
	// LocalAddr and RemoteAddr are each a [*net.TCPAddr].
	LocalAddr, RemoteAddr net.Addr
	// PrivateData is what the peer's application sent with the request. On
	// InfiniBand and RoCE it is padded with zeros.
	PrivateData []byte
	// InitiatorDepth is how many RDMA Reads the peer wants to have in flight, and
	// ResponderDepth how many of this end's it will serve.
	InitiatorDepth, ResponderDepth int

	listener *EndpointListener
	request  *listen.EndpointRequest
	answered atomic.Bool
}

var (
	errAnswered     = errors.New("the request has been answered")
	errReservedData = fmt.Errorf("%w: this private data is reserved for a listener that is busy", os.ErrInvalid)
)

// Accept completes the handshake, which takes a round trip and at most the
// failure timeout. If this end cannot make the endpoint, the peer is rejected.
//
// If no file descriptor is free, Accept first waits for one, for up to half of the
// failure timeout. It then fails with syscall.EMFILE, and the peer may try again.
func (r *EndpointRequest) Accept(ctx context.Context, cfg EndpointConfig) (*Endpoint, error) {
	if r.answered.Swap(true) {
		return nil, r.opError("accept", errAnswered)
	}
	trace := listenTracer{tracer{r.listener.config.Trace}}
	_, remote := r.request.Addrs()
	options := r.listener.config.options()
	options.Trace = trace.Stages(r.request.Provider, remote)

	e, err := r.accept(ctx, cfg, options)
	if err != nil {
		r.request.Fail(err)
		if e != nil {
			e.Abort()
		}
		if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
			err = &dial.ContextError{Err: ctx.Err()}
		}
		trace.AttemptFailed(dial.Attempt{Provider: r.request.Provider, Addr: remote, Err: err})
		return nil, r.opError("accept", err)
	}
	e.start(dialOrigin(dial.Outcome{Options: options}), r.request.Params().PrivateData, 0)
	process.add(e.record)
	trace.hooks.connected(e.Info)
	return e, nil
}

// accept makes the endpoint and answers the peer. It may return the endpoint along
// with an error, so that the caller can reject the request before it aborts that.
func (r *EndpointRequest) accept(ctx context.Context, cfg EndpointConfig, o verbs.Options) (*Endpoint, error) {
	if err := errors.Join(cfg.validate(), ctx.Err()); err != nil {
		return nil, err
	}
	qp, err := r.request.AwaitQP(ctx, cfg.qpConfig(o))
	if err != nil {
		return nil, verbs.AtStage(StageQP, err)
	}
	e := newEndpoint(r.listener.network, qp, cfg)
	params, err := e.prepare(o.Trace, r.request.Provider.Traits().MaxAcceptData)
	if err != nil {
		return e, err
	}
	return e, verbs.AtStage(StageAccept, r.request.Accept(ctx, params))
}

// Reject refuses the request, and does nothing if it has been answered. The private
// data is at most 148 bytes on InfiniBand and RoCE, and 251 on iWARP and shared memory.
// With more, Reject returns a [SizeError], and refuses the peer without any private data.
// It also fails for the one value with which a listener says that it is busy, which
// docs/wire.md gives.
func (r *EndpointRequest) Reject(privateData []byte) error {
	if r.answered.Swap(true) {
		return nil
	}
	err := verbs.CheckSize(privateDataName, len(privateData), r.request.Provider.Traits().MaxRejectData)
	if verbs.IsBusyData(privateData) {
		err = errReservedData
	}
	if err != nil {
		privateData = nil
	}
	rejectErr := r.request.Reject(privateData)
	return r.opError("reject", cmp.Or(err, rejectErr))
}

func (r *EndpointRequest) opError(op string, err error) error {
	return opError(op, r.listener.network, r.LocalAddr, r.RemoteAddr, err)
}
