package conn

import (
	"context"
	"net/http/httptrace"
	"net/netip"
	"slices"
	"sync"

	"github.com/rdmaconn/rdmaconn/internal/dial"
)

// A connectTrace calls the connect hooks of net/http/httptrace for one dial. As in package
// net there is one pair of calls for each address, since tracers tell them apart by that.
// The DNS hooks need nothing from here: the resolver finds them in the context.
type connectTrace struct {
	network string

	mu      sync.Mutex             // held while ConnectStart runs, so that ConnectDone follows it
	hooks   *httptrace.ClientTrace // nil once the dial has ended
	started []netip.AddrPort
}

// traceConnects returns nil if ctx has no connect hooks. Otherwise the context that it
// returns hides them from package net, which would report our sockets and the resolver's.
func traceConnects(ctx context.Context, network string) (context.Context, *connectTrace) {
	hooks := httptrace.ContextClientTrace(ctx)
	if hooks == nil || (hooks.ConnectStart == nil && hooks.ConnectDone == nil) {
		return ctx, nil
	}
	ctx = httptrace.WithClientTrace(withoutClientTrace{ctx}, &httptrace.ClientTrace{
		DNSStart: hooks.DNSStart,
		DNSDone:  hooks.DNSDone,
		// With no hook of package net's at all, that package would still find the old ones.
		ConnectStart: func(string, string) {},
	})
	return ctx, &connectTrace{network: network, hooks: hooks}
}

// withoutClientTrace keeps httptrace.WithClientTrace from adding a context's earlier hooks.
type withoutClientTrace struct{ context.Context }

func (c withoutClientTrace) Value(key any) any {
	value := c.Context.Value(key)
	if _, isTrace := value.(*httptrace.ClientTrace); isTrace {
		return nil
	}
	return value
}

// start calls ConnectStart, if this is the dial's first attempt at remote.
func (t *connectTrace) start(remote netip.AddrPort) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.hooks == nil || slices.Contains(t.started, remote) {
		return
	}
	t.started = append(t.started, remote)
	if t.hooks.ConnectStart != nil {
		t.hooks.ConnectStart(t.network, remote.String())
	}
}

// finish calls ConnectDone for each address that was started, and last for the one that
// connected. Its arguments are the dial's results. t may be nil.
func (t *connectTrace) finish(outcome dial.Outcome, err error) {
	if t == nil {
		return
	}
	t.mu.Lock()
	hooks := t.hooks
	t.hooks = nil
	t.mu.Unlock()
	if hooks.ConnectDone == nil {
		return
	}
	if err != nil {
		outcome = dial.Outcome{}
	}
	attempts := outcome.Others
	if failed, ok := err.(dial.AttemptsError); ok { //nolint:errorlint // it is never wrapped
		attempts = failed
	}
	for _, remote := range t.started {
		if remote != outcome.Reached {
			why := opError("dial", t.network, nil, tcpAddr(remote), whyNotConnected(remote, attempts, err))
			hooks.ConnectDone(t.network, remote.String(), why)
		}
	}
	if slices.Contains(t.started, outcome.Reached) {
		hooks.ConnectDone(t.network, outcome.Reached.String(), nil)
	}
}

// whyNotConnected returns the errors of the attempts at remote, or else that of the dial.
func whyNotConnected(remote netip.AddrPort, attempts []dial.Attempt, dialErr error) error {
	own := slices.DeleteFunc(slices.Clone(attempts), func(a dial.Attempt) bool { return a.Addr != remote })
	switch {
	case len(own) > 0:
		return publicError(dial.AttemptsError(own))
	case dialErr != nil:
		return publicError(dialErr)
	}
	return context.Canceled // another address connected first
}
