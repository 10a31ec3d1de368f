package shm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

var (
	errNoDescriptor = errors.New("the dialer's memory did not arrive, as when no descriptor is free (see ulimit -n)")
	errDialerLeft   = fmt.Errorf("%w, or sent more, before it was answered", verbs.ErrDisconnected)
)

// A request is a dialer's claim of an offer.
type request struct {
	provider Provider
	offer    *offer
	params   verbs.Params
	sock     *socket
	// memory is nil if it could not be mapped, and mapErr then says why.
	memory segment
	mapErr error

	mu       sync.Mutex
	qp       *qp
	answered bool
}

// readRequest reads the handshake of a process that has connected to o's socket.
func (p Provider) readRequest(ctx context.Context, o *offer, sock *socket) (*request, error) {
	b, fd, err := sock.receive(ctx)
	if err != nil {
		return nil, err
	}
	if fd >= 0 {
		defer closeFD(fd)
	}
	m, err := parseMessage(b, o.token)
	if err != nil {
		return nil, err
	}
	refuseDescriptors(sock.fd)
	if !sock.isQuiet() {
		return nil, errDialerLeft
	}
	r := &request{provider: p, offer: o, params: m.Params, sock: sock}
	switch {
	case m.kind != messageRequest:
		r.mapErr = violation("a handshake of kind %d in place of a request", m.kind)
	case fd < 0:
		return nil, errNoDescriptor // a rejection would be taken for the application's
	default:
		r.mapErr = checkSegment(fd)
		if r.mapErr == nil {
			r.memory, r.mapErr = mapSegment(fd)
		}
	}
	return r, nil
}

// Addrs implements verbs.Request.
func (r *request) Addrs() (local, remote netip.AddrPort) { return r.offer.listener, r.offer.dialer }

// Params implements verbs.Request.
func (r *request) Params() verbs.Params { return r.params }

// NewQP implements verbs.Request.
func (r *request) NewQP(cfg verbs.QPConfig) (verbs.QP, error) {
	var q *qp
	err := cfg.Trace.Run(verbs.StageQP, func() (err error) {
		if r.mapErr != nil {
			return r.mapErr
		}
		q, err = newQP(cfg)
		return err
	})
	if err != nil {
		return nil, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.qp = q
	return q, nil
}

// markAnswered reports whether the caller is the one to answer, and returns the queue pair.
func (r *request) markAnswered() (q *qp, first bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	first = !r.answered
	r.answered = true
	return r.qp, first
}

// Reject implements verbs.Request.
func (r *request) Reject(privateData []byte) error {
	if err := verbs.CheckSize("private data", len(privateData), maxPrivateData); err != nil {
		return err
	}
	if _, first := r.markAnswered(); first {
		_ = r.answer(messageReject, verbs.Params{PrivateData: privateData}) // the dialer may have gone
		r.end()
	}
	return nil
}

func (r *request) answer(kind messageKind, p verbs.Params) error {
	m := message{kind: kind, secret: r.offer.proof, Params: p}
	return r.sock.send(m.marshal(), -1)
}

// end frees what a request that was not accepted holds.
func (r *request) end() {
	r.sock.close()
	if r.memory != nil {
		r.memory.unmap()
	}
}

// Accept implements verbs.Request.
func (r *request) Accept(ctx context.Context, p verbs.Params) error {
	if err := verbs.CheckSize("private data", len(p.PrivateData), maxPrivateData); err != nil {
		return verbs.AtStage(verbs.StageAccept, err)
	}
	q, first := r.markAnswered()
	if !first {
		return errors.New("the request has been answered already")
	}
	err := errors.New("cannot accept a request that has no queue pair")
	if q != nil {
		err = q.options.Trace.Run(verbs.StageAccept, func() error {
			return q.runHandshake(ctx, func(context.Context) error { return r.accept(q, p) })
		})
	}
	if err != nil {
		r.end()
	}
	return err
}

func (r *request) accept(q *qp, p verbs.Params) error {
	p.InitiatorDepth = min(clampDepth(p.InitiatorDepth), r.params.ResponderDepth)
	p.ResponderDepth = min(clampDepth(p.ResponderDepth), r.params.InitiatorDepth)
	if err := r.answer(messageAccept, p); err != nil {
		return fmt.Errorf("%w before it was accepted: %s", verbs.ErrDisconnected, err.Error())
	}
	return q.open(r.sock, r.memory, listener, r.provider.info(r.offer.listener, r.offer.dialer, p))
}
