package dial

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/gate"
	"github.com/rdmaconn/rdmaconn/provider"
)

var errSinglePathPeer = fmt.Errorf("the peer cannot use several paths together: %w", errors.ErrUnsupported)

// An offeredStream is a stream whose handshake offered multipath. If the peer
// agrees, it becomes the first subflow of the connection.
type offeredStream struct {
	*stream.Conn
	offer stream.Extension
}

// dialMultipath races the plan's paths, and has the others join the winner.
func (d *dialer) dialMultipath(ctx context.Context) (Conn, error) {
	count := len(d.plan.Paths)
	if count > multipath.MaxPaths {
		return Conn{}, fmt.Errorf("%d paths are over the limit of %d for one connection", count, multipath.MaxPaths)
	}
	if count < 2 || !d.plan.Together {
		return Conn{}, fmt.Errorf("cannot survive the failure of a %s: Paths gave no paths to use together",
			d.plan.Survive)
	}
	redialer := newRedialer(ctx, d)
	plan := multipath.Plan{Paths: d.plan.Paths, Stripe: d.plan.Stripe, Class: d.Options.Class, Redialer: redialer}
	open := func(ctx context.Context, p verbs.Provider, path provider.Path, o verbs.Options) (offeredStream, error) {
		offer := plan.Offer(indexOfRoute(plan.Paths, path))
		if d.claim != nil {
			offer = d.claim.token.ClaimWith(offer)
		}
		cfg := stream.Config{Options: o, MaxWindow: d.MaxWindow, Racing: true, Extension: offer}
		s, err := d.dialStream(ctx, p, path, cfg)
		return offeredStream{s, offer}, err
	}
	first, err := race(ctx, d, open, offeredStream.Abort)
	if err != nil {
		return Conn{}, err
	}
	agreed, err := multipath.Agreed(first.Conn)
	if err != nil {
		first.Abort()
		return Conn{}, verbs.AtStage(verbs.StageConnect, err)
	}
	if !agreed {
		return d.useSinglePath(first.Conn)
	}

	cfg := multipath.Config{Timeout: d.Options.Timeout(), MaxWindow: d.MaxWindow, Notify: d.Tracer.PathEvents()}
	if d.claim != nil {
		cfg.Local, cfg.Remote = d.claim.first.Local, d.claim.first.Remote
	}
	m := plan.Open(first.Conn, first.offer, cfg)
	if err := d.startMultipath(ctx, m); err != nil {
		m.Abort()
		return Conn{}, err
	}
	return Conn{Multi: m}, nil
}

// startMultipath waits for m's other paths to join, and then lets the peer accept
// m. If the plan must survive a failure, every path has to join.
func (d *dialer) startMultipath(ctx context.Context, m *multipath.Conn) error {
	needAll := d.plan.Survive != ""
	var missing int
	var err error
	if needAll {
		missing, err = d.awaitAllPaths(ctx, m)
	} else {
		// Slower paths join after the dial has returned.
		missing, err = m.AwaitPaths(ctx, time.Now().Add(d.fallbackDelay()), false)
	}
	if ctx.Err() != nil {
		return &ContextError{Err: ctx.Err()}
	}
	if needAll && missing >= 0 {
		err = cmp.Or[error](err, connectTimeoutError(d.Options.Timeout()))
		return fmt.Errorf("cannot survive the failure of a %s without the path %v: %w",
			d.plan.Survive, d.plan.Paths[missing], err)
	}
	return verbs.AtStage(verbs.StageConnect, m.Start())
}

// awaitAllPaths is m.AwaitPaths for every path, until the dial's deadline. A join may
// be waiting for its turn, so each answer to another one starts the time afresh.
func (d *dialer) awaitAllPaths(ctx context.Context, m *multipath.Conn) (missing int, err error) {
	deadline := d.deadline
	for {
		missing, err = m.AwaitPaths(ctx, deadline, true)
		if missing < 0 || err != nil || ctx.Err() != nil {
			return missing, err
		}
		renewed := gate.LastAnswer(d.plan.Paths[missing], gate.Join).Add(d.Options.Timeout())
		if !renewed.After(deadline) {
			return missing, nil
		}
		deadline = renewed
	}
}

// useSinglePath continues with s alone, because its peer has no multipath. That is
// an error if the plan must survive a failure.
func (d *dialer) useSinglePath(s *stream.Conn) (Conn, error) {
	if d.plan.Survive != "" {
		s.Abort()
		err := fmt.Errorf("cannot survive the failure of a %s: %w", d.plan.Survive, errSinglePathPeer)
		return Conn{}, verbs.AtStage(verbs.StageConnect, err)
	}
	d.unapplied = []string{"Paths: only one is used, since the peer cannot use several together"}
	return commit(s)
}
