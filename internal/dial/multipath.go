package dial

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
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
	deadline := time.Now().Add(d.Options.Timeout())
	plan := multipath.Plan{
		Paths:    d.plan.Paths,
		Stripe:   d.plan.Stripe,
		Redialer: &redialer{dialer: d, paths: slices.Clone(d.plan.Paths)},
	}
	open := func(ctx context.Context, p verbs.Provider, path provider.Path, o verbs.Options) (offeredStream, error) {
		offer := plan.Offer(indexOfRoute(plan.Paths, path))
		cfg := stream.Config{Options: o, MaxWindow: d.MaxWindow, Racing: true, Extension: offer}
		s, err := stream.Dial(ctx, p, path, cfg)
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

	m := plan.Open(first.Conn, first.offer, multipath.Config{
		Timeout:   d.Options.Timeout(),
		MaxWindow: d.MaxWindow,
		Notify:    d.Tracer.PathEvents(),
	})
	if err := d.startMultipath(ctx, m, deadline); err != nil {
		m.Abort()
		return Conn{}, err
	}
	return Conn{Multi: m}, nil
}

// startMultipath waits for m's other paths to join, and then lets the peer accept
// m. If the plan must survive a failure, every path has to join before deadline.
func (d *dialer) startMultipath(ctx context.Context, m *multipath.Conn, deadline time.Time) error {
	needAll := d.plan.Survive != ""
	if !needAll {
		// Slower paths join after the dial has returned.
		deadline = time.Now().Add(d.fallbackDelay())
	}
	joinCtx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	missing, err := m.AwaitPaths(joinCtx, needAll)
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

// A redialer opens the subflows of a multipath connection after the first, for as
// long as the connection lasts.
type redialer struct {
	dialer *dialer

	mu    sync.Mutex
	paths []provider.Path // by the index of the subflow
}

// Dial implements multipath.Redialer.
func (r *redialer) Dial(
	ctx context.Context, index int, within time.Duration, extension func() stream.Extension,
) (*stream.Conn, error) {
	r.mu.Lock()
	path := r.paths[index]
	r.mu.Unlock()

	open := func(ctx context.Context, p verbs.Provider, path provider.Path, o verbs.Options) (*stream.Conn, error) {
		cfg := stream.Config{Options: o, MaxWindow: r.dialer.MaxWindow, Extension: extension()}
		return stream.Dial(ctx, p, path, cfg)
	}
	attemptCtx, cancel := withConnectTimeout(ctx, within)
	defer cancel()
	c := candidate{provider: path.Provider.(verbs.Provider), remote: path.Remote, path: &path}
	s, err := tryCandidate(attemptCtx, r.dialer, c, open)
	if err != nil && ctx.Err() == nil {
		c.err = err
		r.dialer.Tracer.AttemptFailed(c.attempt())
	}
	return s, err
}

// Replan implements multipath.Redialer. It asks for a new plan, and changes the
// subflow's route only if that plan has dropped it and offers a replacement.
func (r *redialer) Replan(ctx context.Context, index int) {
	ctx, cancel := context.WithTimeout(ctx, r.dialer.Options.Timeout()/2)
	defer cancel()
	request := r.dialer.request
	request.Redial = true
	plan, err := r.dialer.Paths(ctx, request)
	if err != nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if i := indexOfRoute(plan.Paths, r.paths[index]); i >= 0 {
		r.paths[index] = plan.Paths[i] // the route is the same, but its details may be newer
		return
	}
	others := slices.Delete(slices.Clone(r.paths), index, index+1)
	for _, path := range plan.Paths {
		if r.canJoin(path, others) {
			r.paths[index] = path
			return
		}
	}
}

// canJoin reports whether the dial's settings allow path beside others. It must be
// a new route, and share no component whose failure the connection must survive.
func (r *redialer) canJoin(path provider.Path, others []provider.Path) bool {
	p, ok := path.Provider.(verbs.Provider)
	if !ok || !r.dialer.Admits(p) || indexOfRoute(others, path) >= 0 {
		return false
	}
	return !slices.ContainsFunc(others, func(other provider.Path) bool {
		return shareComponent(path, other, r.dialer.plan.Survive)
	})
}

// indexOfRoute returns the index of the first of paths that takes the same route
// as p, or -1.
func indexOfRoute(paths []provider.Path, p provider.Path) int {
	name := p.String()
	return slices.IndexFunc(paths, func(q provider.Path) bool {
		return q.Provider == p.Provider && q.String() == name
	})
}

// shareComponent reports whether a and b both depend on a component of one of the
// given kinds, such as a port or a switch.
func shareComponent(a, b provider.Path, kinds qos.Domains) bool {
	for _, ofA := range a.Components {
		if !kinds.Has(ofA.Kind) {
			continue
		}
		for _, ofB := range b.Components {
			if ofA.Identity() == ofB.Identity() {
				return true
			}
		}
	}
	return false
}
