package dial

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// askControl lets the user's Control refuse a try that has no socket. A provider that makes
// one applies Control itself.
func (d *dialer) askControl(a *attempt) error {
	protocol := "tcp"
	if d.Datagrams {
		protocol = "udp"
	} else if a.provider.Traits().OverTCP || isLocal(a.provider) {
		return nil
	}
	return verbs.AtStage(verbs.StageConnect, d.Options.Control.Ask(a.ctx, protocol, a.remote))
}

// valuesForControl returns a context for the attempts that may outlive the dial. It never
// ends. It keeps ctx's values only if there is a Control, which may decide by them.
func (c *Config) valuesForControl(ctx context.Context) context.Context {
	if c.Options.Control == nil {
		return context.Background()
	}
	return context.WithoutCancel(ctx)
}

// withValues returns a context that ends with ctx, and has the values of both.
func withValues(ctx, values context.Context) context.Context { return valuesContext{ctx, values} }

type valuesContext struct {
	context.Context
	values context.Context
}

func (c valuesContext) Value(key any) any {
	if v := c.Context.Value(key); v != nil {
		return v
	}
	return c.values.Value(key)
}

// A listingControl carries a dial's Control to the probes that its path source makes. It
// travels in the context, so that it passes through sources that wrap another.
type listingControl struct {
	control verbs.Control
	refusal atomic.Pointer[error] // the latest error that control returned for a probe
}

type listingControlKey struct{}

// listingControlOf returns nil if ctx is not that of a dial with a Control.
func listingControlOf(ctx context.Context) *listingControl {
	l, _ := ctx.Value(listingControlKey{}).(*listingControl)
	return l
}

// HasControl reports whether a Control sees the probes that are made with ctx.
func HasControl(ctx context.Context) bool { return listingControlOf(ctx) != nil }

// ControlRefusal returns an error that the Control in ctx has returned for a probe, or nil.
// What was listed with ctx may then not hold for another dial.
func ControlRefusal(ctx context.Context) error {
	if l := listingControlOf(ctx); l != nil && l.refusal.Load() != nil {
		return *l.refusal.Load()
	}
	return nil
}

// callPaths calls d.Paths with a context through which Control sees its probes.
func (d *dialer) callPaths(ctx context.Context, req PathRequest) (PathPlan, error) {
	if d.Options.Control == nil {
		return d.Paths(ctx, req)
	}
	ctx = context.WithValue(ctx, listingControlKey{}, &listingControl{control: d.Options.Control})
	plan, err := d.Paths(ctx, req)
	if refusal := ControlRefusal(ctx); err != nil && refusal != nil && !verbs.IsControlError(err) {
		err = fmt.Errorf("%w; %w", refusal, err)
	}
	return plan, err
}
