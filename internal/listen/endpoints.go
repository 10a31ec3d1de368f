package listen

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// An EndpointListener queues requests for an application that answers them itself.
type EndpointListener struct {
	config Config
	binder *Binder[verbs.Listener]
	queue  *acceptQueue[*EndpointRequest]
	// overflowing counts the goroutines of the requests that wait for a place.
	overflowing sync.WaitGroup
}

// An EndpointRequest is a request, with the provider through which it arrived.
type EndpointRequest struct {
	verbs.Request
	Provider verbs.Provider
	config   *Config
}

// Endpoints binds cfg.Addr for endpoints.
func Endpoints(cfg Config) (*EndpointListener, error) {
	l := &EndpointListener{config: cfg, queue: newAcceptQueue[*EndpointRequest](cfg.Backlog)}
	binder, err := Requests(cfg, l.handle)
	if err != nil {
		return nil, err
	}
	l.binder = binder
	return l, nil
}

// Next waits for a request, which the caller must accept or reject. It fails only with
// net.ErrClosed or ctx's error.
func (l *EndpointListener) Next(ctx context.Context) (*EndpointRequest, error) {
	return l.queue.pop(ctx)
}

// Addr is [Binder.Addr].
func (l *EndpointListener) Addr() netip.AddrPort { return l.binder.Addr() }

// Bindings is [Binder.Bindings].
func (l *EndpointListener) Bindings() []dial.Attempt { return l.binder.Bindings() }

// Close frees the port, and rejects the requests that Next has not returned. A second
// Close fails with net.ErrClosed, but it too waits until the port is free.
func (l *EndpointListener) Close() error {
	waiting, err := l.queue.close()
	l.binder.Close()
	l.overflowing.Wait()
	for _, r := range waiting {
		r.Fail(nil)
	}
	return err
}

// handle queues req, or tells its dialer that the listener is busy.
func (l *EndpointListener) handle(ctx context.Context, p verbs.Provider, req verbs.Request) {
	r := &EndpointRequest{Request: req, Provider: p, config: &l.config}
	switch {
	case l.queue.reserve():
		l.push(r)
	case l.queue.joinOverflow():
		l.overflowing.Go(func() {
			if l.queue.awaitPlace(ctx, l.config.Options.Timeout()) {
				l.push(r)
			} else {
				l.refuseAsBusy(r)
			}
		})
	default:
		l.refuseAsBusy(r)
	}
}

func (l *EndpointListener) push(r *EndpointRequest) {
	if !l.queue.push(r) {
		r.Fail(nil)
	}
}

func (l *EndpointListener) refuseAsBusy(r *EndpointRequest) {
	r.Fail(verbs.ErrBusy)
	_, remote := r.Addrs()
	l.config.reportFailure(r.Provider, remote, stream.ErrBacklog)
}

// AwaitQP is NewQP, but if no descriptor is free it waits for one, for at most half of
// the failure timeout.
func (r *EndpointRequest) AwaitQP(ctx context.Context, cfg verbs.QPConfig) (verbs.QP, error) {
	return r.config.waiting(ctx, r.Provider, r.Request, time.Now()).NewQP(cfg)
}

// Fail rejects a request that this end cannot serve because of err. If that matches
// verbs.ErrBusy, the dialer is told to try again.
func (r *EndpointRequest) Fail(err error) {
	var data []byte
	if errors.Is(err, verbs.ErrBusy) {
		data = []byte(verbs.BusyData)
	}
	_ = r.Reject(data) // the peer may have gone
}
