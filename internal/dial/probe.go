package dial

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/multipath"
	"github.com/rdmaconn/rdmaconn/internal/protocol/probe"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/verbs/gate"
	"github.com/rdmaconn/rdmaconn/provider"
)

// The backoff between the tries of a probe.
const (
	firstProbeBackoff = 4 * time.Millisecond
	maxProbeBackoff   = 200 * time.Millisecond
)

// Probe opens a probe along path, and retries after transient errors. After o's
// failure timeout it gives up with [verbs.ErrUnreachable], or with the listener's
// refusal if the listener is busy. The probe ends when ctx does. If ctx is that of a
// dial, the dial's Control sees the probe.
func Probe(ctx context.Context, p verbs.Provider, path provider.Path, o verbs.Options) (*probe.Client, error) {
	path.Provider = p
	listing := listingControlOf(ctx)
	if listing != nil {
		o.Control = listing.control
	}
	s, err := tryPath(ctx, Config{Options: o, Tracer: NoTracer{}}, gate.Probe, path, o.Timeout(), probe.Connect)
	if listing != nil && verbs.IsControlError(err) {
		listing.refusal.Store(&err)
	}
	if _, timedOut := errors.AsType[connectTimeoutError](err); timedOut {
		// The usual text names a setting that probes do not have.
		return nil, fmt.Errorf("%w: no answer within %v", verbs.ErrUnreachable, o.Timeout())
	}
	if err != nil {
		return nil, err
	}
	return probe.NewClient(ctx, s, o.Timeout())
}

// Along calls open for path, in its turn and again after transient errors, for at most the
// failure timeout. It is for a connection that is added to one that the caller has.
func Along[T any](ctx context.Context, path provider.Path, o verbs.Options, open OpenFunc[T]) (T, error) {
	return tryPath(ctx, Config{Options: o, Tracer: NoTracer{}}, gate.Join, path, o.Timeout(), open)
}

// NoTracer is a Tracer that ignores everything, except that a multipath connection's events go to
// Notify if that is set.
type NoTracer struct{ Notify func(multipath.Event) }

// Stages implements Tracer.
func (NoTracer) Stages(provider.Provider, netip.AddrPort) verbs.Trace { return nil }

// Retry implements Tracer.
func (NoTracer) Retry(Attempt, time.Duration) {}

// AttemptFailed implements Tracer.
func (NoTracer) AttemptFailed(Attempt) {}

// PathEvents implements Tracer.
func (t NoTracer) PathEvents() func(multipath.Event) { return t.Notify }
