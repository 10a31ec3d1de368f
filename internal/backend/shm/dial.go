package shm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// An activeQP is the queue pair of the end that dials.
type activeQP struct {
	*qp
	provider Provider
	path     provider.Path
	// offer is nil if Connect has to ask for one.
	offer *offer
}

// A claimer is a Provider whose queue pair takes an offer that has been made.
type claimer struct {
	Provider
	offer *offer
}

// NewQP implements verbs.Provider.
func (c claimer) NewQP(_ context.Context, path provider.Path, cfg verbs.QPConfig) (verbs.ActiveQP, error) {
	return c.newActiveQP(path, cfg, c.offer)
}

// NewQP implements verbs.Provider.
func (p Provider) NewQP(ctx context.Context, path provider.Path, cfg verbs.QPConfig) (verbs.ActiveQP, error) {
	if path.Device != deviceName {
		return nil, verbs.AtStage(verbs.StageRoute, fmt.Errorf("%w: no device %q", verbs.ErrStalePath, path.Device))
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	return p.newActiveQP(path, cfg, nil)
}

func (p Provider) newActiveQP(path provider.Path, cfg verbs.QPConfig, o *offer) (verbs.ActiveQP, error) {
	q := &activeQP{provider: p, path: path, offer: o}
	err := cfg.Trace.Run(verbs.StageQP, func() (err error) {
		q.qp, err = newQP(cfg)
		return err
	})
	if err != nil {
		return nil, err
	}
	return q, nil
}

// Connect implements verbs.ActiveQP.
func (q *activeQP) Connect(ctx context.Context, p verbs.Params) (answer verbs.Params, err error) {
	err = q.options.Trace.Run(verbs.StageConnect, func() error {
		if err := verbs.CheckSize("private data", len(p.PrivateData), maxPrivateData); err != nil {
			return err
		}
		return q.runHandshake(ctx, func(ctx context.Context) (err error) {
			if q.offer == nil {
				q.offer, err = q.ask(ctx)
			}
			if err == nil {
				answer, err = q.claim(ctx, p)
			}
			return err
		})
	})
	return answer, err
}

// ask makes a request over TCP that does nothing but ask for an offer.
func (q *activeQP) ask(ctx context.Context) (*offer, error) {
	text, err := q.provider.Ask(q.path.Remote)
	if err != nil {
		return nil, err
	}
	path, err := overTCP.Route(ctx, verbs.Query{Local: q.path.Local, Remote: q.path.Remote})
	if err != nil {
		return nil, err
	}
	var local netip.AddrPort
	options := verbs.Options{FailureTimeout: q.options.FailureTimeout, Control: q.options.Control}
	options.PortOpen = func(addr netip.AddrPort) {
		local = addr
		if q.options.PortOpen != nil {
			q.options.PortOpen(addr)
		}
	}
	first, err := overTCP.NewQP(ctx, path, verbs.QPConfig{Options: options})
	if err != nil {
		return nil, err
	}
	defer first.Close()
	_, rejection := first.Connect(ctx, verbs.Params{PrivateData: []byte(text)})
	if !q.provider.IsOffer(rejection) {
		return nil, explainNoOffer(rejection)
	}
	return q.provider.offerIn(rejection, local, q.path.Remote)
}

// explainNoOffer returns the error for the outcome of a request that got no offer.
func explainNoOffer(outcome error) error {
	reject, _ := errors.AsType[*verbs.RejectError](outcome)
	if outcome != nil && !errors.Is(outcome, verbs.ErrRejected) {
		return outcome
	}
	if reject != nil && verbs.IsBusyData(reject.Data) {
		return outcome
	}
	return verbs.ExplainRefusal(&verbs.RejectError{Reason: verbs.RejectNoListener}, verbs.ErrNoOffer.Error())
}

// claim connects to the offer's socket, exchanges the handshake, and opens q.
func (q *activeQP) claim(ctx context.Context, p verbs.Params) (answer verbs.Params, err error) {
	sock, err := q.provider.dialOffer(q.offer)
	if err != nil {
		return verbs.Params{}, explainBrokenOffer(err)
	}
	memory, fd, err := newSegment()
	if err != nil {
		sock.close()
		return verbs.Params{}, verbs.ExplainShortage(err)
	}
	request := message{kind: messageRequest, secret: q.offer.token, Params: p}
	err = sock.send(request.marshal(), fd)
	closeFD(fd)
	if err == nil {
		answer, err = readAnswer(ctx, sock, q.offer.proof)
	}
	if err == nil {
		p.InitiatorDepth = min(clampDepth(p.InitiatorDepth), answer.ResponderDepth)
		p.ResponderDepth = min(clampDepth(p.ResponderDepth), answer.InitiatorDepth)
		err = q.open(sock, memory, dialer, q.provider.info(q.offer.dialer, q.offer.listener, p))
	}
	if err != nil {
		sock.close()
		memory.unmap()
	}
	return answer, explainBrokenOffer(err)
}

func readAnswer(ctx context.Context, sock *socket, proof secret) (verbs.Params, error) {
	b, fd, err := sock.receive(ctx)
	if err != nil {
		return verbs.Params{}, err
	}
	if fd >= 0 {
		closeFD(fd)
	}
	m, err := parseMessage(b, proof)
	switch {
	case err != nil:
		return verbs.Params{}, err
	case m.kind == messageReject:
		return verbs.Params{}, &verbs.RejectError{Reason: verbs.RejectApplication, Data: m.PrivateData}
	case m.kind != messageAccept:
		return verbs.Params{}, violation("a handshake of kind %d in place of an answer", m.kind)
	}
	return m.Params, nil
}

// explainBrokenOffer words an error that means that the offer's socket is not there, is full
// or has closed. Another offer may do better. It returns any other error as it is.
func explainBrokenOffer(err error) error {
	for _, gone := range []error{
		syscall.ECONNREFUSED, syscall.ENOENT, syscall.EAGAIN, syscall.ECONNRESET, syscall.EPIPE, io.ErrUnexpectedEOF,
	} {
		if errors.Is(err, gone) && !errors.Is(err, verbs.ErrRejected) {
			const why = "the listener withdrew its offer of shared memory: it has closed or has no descriptor free, " +
				"or is in another network namespace"
			return verbs.Transient(verbs.ExplainRefusal(&verbs.RejectError{Reason: verbs.RejectNoListener}, why))
		}
	}
	return err
}
