package conn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// together is a connection over several paths, as a transport.
type together struct{ *multipath.Conn }

func (t together) CopyFrom(r io.Reader) (n int64, readErr, writeErr error) { return copyPlainly(t, r) }
func (t together) CopyTo(w io.Writer) (n int64, readErr, writeErr error)   { return copyPlainly(w, t) }

// An offered stream is the first path of a connection, if its peer agrees.
type offered struct {
	*stream.Conn
	offer stream.Extension
}

var errOnePathPeer = fmt.Errorf("the peer cannot use several paths together: %w", errors.ErrUnsupported)

// dialTogether opens the first of the plan's paths that connects, and has the
// others join it.
func (dl *dialing) dialTogether(ctx context.Context) (*Conn, error) {
	survive, timeout := dl.plan.Survive, dl.options().Timeout()
	if n := len(dl.plan.Paths); n > multipath.MaxPaths {
		return nil, fmt.Errorf("%d paths are over the limit of %d for one connection", n, multipath.MaxPaths)
	} else if n < 2 || !dl.plan.Together {
		return nil, fmt.Errorf("cannot survive the failure of a %s: Paths gave no paths to use together", survive)
	}
	end := time.Now().Add(timeout)
	plan := multipath.Plan{Paths: dl.plan.Paths, Stripe: dl.plan.Stripe, Redialer: newRedialer(dl)}
	s, err := race(ctx, dl, opener[offered]{
		open: func(ctx context.Context, p verbs.Provider, path provider.Path, o verbs.Options) (offered, error) {
			offer := plan.Offer(slices.IndexFunc(plan.Paths, sameRoute(path)))
			s, err := stream.Dial(ctx, p, path, stream.Config{Options: o, MaxWindow: dl.MaxWindow, Racing: true, Extension: offer})
			return offered{s, offer}, err
		},
		discard: offered.Abort,
	})
	if err != nil {
		return nil, err
	}
	if agreed, err := multipath.Agreed(s.Conn); err != nil {
		s.Abort()
		return nil, verbs.AtStage(StageConnect, err)
	} else if !agreed {
		return dl.makeDo(s.Conn)
	}

	m := plan.Open(s.Conn, s.offer, multipath.Config{Timeout: timeout, MaxWindow: dl.MaxWindow, Notify: dl.Trace.pathEvents()})
	if survive == "" {
		// Paths that are slower than this join later.
		end = time.Now().Add(dl.headStart(timeout))
	}
	joining, cancel := context.WithDeadline(ctx, end)
	defer cancel()
	missing, why := m.AwaitPaths(joining, survive != "")
	switch {
	case ctx.Err() != nil:
		err = &cutShort{ctx.Err()}
	case missing >= 0 && survive != "":
		err = fmt.Errorf("cannot survive the failure of a %s without the path %v: %w",
			survive, plan.Paths[missing], cmp.Or[error](why, silence(timeout)))
	default:
		err = verbs.AtStage(StageConnect, m.Start())
	}
	if err != nil {
		m.Abort()
		return nil, err
	}
	c := newConn(dl.network, pace(together{m}, dl.plan.ServiceRate), origin{options: dl.options()})
	c.paths = m
	return c, nil
}

// makeDo uses s alone, unless the plan rules that out.
func (dl *dialing) makeDo(s *stream.Conn) (*Conn, error) {
	if dl.plan.Survive != "" {
		s.Abort()
		return nil, verbs.AtStage(StageConnect, fmt.Errorf("cannot survive the failure of a %s: %w", dl.plan.Survive, errOnePathPeer))
	}
	if err := s.Commit(); err != nil {
		return nil, verbs.AtStage(StageConnect, err)
	}
	o := dl.origin()
	o.unapplied = []string{"Paths: only one is used, since the peer cannot use several together"}
	return newConn(dl.network, pace(s, dl.plan.ServiceRate), o), nil
}

// sameRoute returns a test for paths that lead the same way as p.
func sameRoute(p provider.Path) func(provider.Path) bool {
	name := p.String()
	return func(q provider.Path) bool { return q.Provider == p.Provider && q.String() == name }
}

// A redialer opens the further paths of a connection, for as long as it lasts.
type redialer struct {
	dl *dialing

	mu     sync.Mutex
	routes []provider.Path
}

func newRedialer(dl *dialing) *redialer {
	return &redialer{dl: dl, routes: slices.Clone(dl.plan.Paths)}
}

// Dial implements multipath.Redialer.
func (r *redialer) Dial(ctx context.Context, index int, within time.Duration, extension func() stream.Extension) (*stream.Conn, error) {
	r.mu.Lock()
	path := r.routes[index]
	r.mu.Unlock()
	bounded, cancel := context.WithTimeoutCause(ctx, within, silence(within))
	defer cancel()
	c := candidate{provider: path.Provider.(verbs.Provider), remote: path.Remote, path: &path}
	s, err := try(bounded, r.dl, c, func(ctx context.Context, p verbs.Provider, path provider.Path, o verbs.Options) (*stream.Conn, error) {
		return stream.Dial(ctx, p, path, stream.Config{Options: o, MaxWindow: r.dl.MaxWindow, Extension: extension()})
	})
	if c.err = err; err != nil && ctx.Err() == nil {
		r.dl.Trace.attemptFailed(c.attempt())
	}
	return s, err
}

// Replan implements multipath.Redialer. It keeps the route unless the Dialer's
// Paths now names others in its place, and one of those fits the rest.
func (r *redialer) Replan(ctx context.Context, index int) {
	ctx, cancel := context.WithTimeout(ctx, r.dl.options().Timeout()/2)
	defer cancel()
	request := r.dl.request
	request.Redial = true
	plan, err := r.dl.Paths.Plan(ctx, request)
	if err != nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if i := slices.IndexFunc(plan.Paths, sameRoute(r.routes[index])); i >= 0 {
		r.routes[index] = plan.Paths[i] // its details may be newer
		return
	}
	rest := slices.Delete(slices.Clone(r.routes), index, index+1)
	for _, path := range plan.Paths {
		p, ok := path.Provider.(verbs.Provider)
		clashes := func(other provider.Path) bool { return sameRoute(path)(other) || share(path, other, r.dl.plan.Survive) }
		if ok && admits(p, r.dl.network, r.dl.Backend) && !slices.ContainsFunc(rest, clashes) {
			r.routes[index] = path
			return
		}
	}
}

// share reports whether a and b depend on one component of the given kinds.
func share(a, b provider.Path, kinds qos.Domains) bool {
	return slices.ContainsFunc(a.Components, func(c qos.Component) bool {
		return kinds.Has(c.Kind) && slices.ContainsFunc(b.Components, func(d qos.Component) bool { return c.Identity() == d.Identity() })
	})
}

func answer(req verbs.Request, hello stream.Hello, cfg stream.Config) multipath.AcceptFunc {
	return func(ctx context.Context, e stream.Extension) (*stream.Conn, error) {
		if err := ctx.Err(); err != nil {
			_ = req.Reject(stream.Refusal(stream.ErrBacklog)) // the peer may have gone
			return nil, err
		}
		cfg.Extension = e
		return stream.Accept(ctx, req, hello, cfg)
	}
}

// acceptTogether is handshake for a dialer that offers several paths.
func (l *Listener) acceptTogether(req verbs.Request, hello stream.Hello, cfg stream.Config) (*Conn, error) {
	local, remote := req.Addrs()
	m, err := l.joins.Accept(l.ctx, hello.Extension, local, remote, answer(req, hello, cfg),
		multipath.Config{Timeout: cfg.Timeout(), MaxWindow: cfg.MaxWindow, Notify: l.config.Trace.pathEvents()})
	if err != nil {
		return nil, err
	}
	c := newConn(l.network, together{m}, origin{options: cfg.Options})
	c.paths = m
	l.config.Trace.connected(c.Info)
	return c, nil
}

// handleJoin takes up a request for a further path. That needs no place in the
// backlog, which would let a busy listener's connections lose their standbys.
func (l *Listener) handleJoin(req verbs.Request, hello stream.Hello, failed func(error)) {
	join, err := l.joins.Admit(hello.Extension)
	if err != nil {
		_ = req.Reject(stream.Refusal(err)) // the peer may have gone
		failed(err)
		return
	}
	l.handshakes.Go(func() {
		cfg := l.streamConfig()
		cfg.Class = hello.ClassFor(cfg.Class)
		if err := join.Finish(l.ctx, answer(req, hello, cfg)); err != nil {
			failed(err)
		}
	})
}
