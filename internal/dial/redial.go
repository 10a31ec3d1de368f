package dial

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/gate"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A redialer opens the subflows of a multipath connection after the first, for as
// long as the connection lasts.
type redialer struct {
	dialer *dialer
	values context.Context // what Control needs of the dial's context

	mu    sync.Mutex
	paths []provider.Path // by the index of the subflow
}

func newRedialer(ctx context.Context, d *dialer) *redialer {
	return &redialer{dialer: d, values: d.valuesForControl(ctx), paths: slices.Clone(d.plan.Paths)}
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
	s, err := tryPath(withValues(ctx, r.values), r.dialer.Config, gate.Join, path, within, open)
	if err != nil && ctx.Err() == nil {
		r.dialer.Tracer.AttemptFailed(Attempt{Provider: path.Provider, Addr: path.Remote, Err: err})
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
	plan, err := r.dialer.askPaths(withValues(ctx, r.values), request)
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
// a new route, and one that leaves no component, of the kinds to survive, on which all
// the paths depend. Paths that have a bandwidth together may share some.
func (r *redialer) canJoin(path provider.Path, others []provider.Path) bool {
	p, ok := path.Provider.(verbs.Provider)
	if !ok || !r.dialer.Admits(p) || !r.dialer.Family().Has(path.Remote.Addr()) || indexOfRoute(others, path) >= 0 {
		return false
	}
	return !slices.ContainsFunc(path.Components, func(c qos.Component) bool {
		return r.dialer.plan.Survive.Has(c.Kind) && allDependOn(others, c)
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

// allDependOn reports whether c is a component of every one of paths.
func allDependOn(paths []provider.Path, c qos.Component) bool {
	same := func(other qos.Component) bool { return other.Identity() == c.Identity() }
	for _, p := range paths {
		if !slices.ContainsFunc(p.Components, same) {
			return false
		}
	}
	return true
}
