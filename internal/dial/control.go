package dial

import (
	"context"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// askControl lets the user's Control refuse a try that has no socket. A provider that makes
// one applies Control itself.
func (d *dialer) askControl(a *attempt) error {
	protocol := "tcp"
	if d.Datagrams {
		protocol = "udp"
	} else if a.provider.Traits().OverTCP {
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
