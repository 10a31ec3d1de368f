package dial

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/protocol/probe"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// The backoff between the tries of a probe.
const (
	firstProbeBackoff = 4 * time.Millisecond
	maxProbeBackoff   = 200 * time.Millisecond
)

// Probe opens a probe along path, and retries after transient errors. After o's
// failure timeout it gives up with [verbs.ErrUnreachable], or with the listener's
// refusal if the listener is busy. The probe ends when ctx does.
func Probe(ctx context.Context, p verbs.Provider, path provider.Path, o verbs.Options) (*probe.Client, error) {
	connectCtx, cancel := context.WithTimeout(ctx, o.Timeout())
	defer cancel()
	r := retrier{first: firstProbeBackoff, limit: maxProbeBackoff}
	var s *stream.Conn
	err := r.do(connectCtx, func() (err error) {
		s, err = probe.Connect(connectCtx, p, path, o)
		return err
	})
	if err == nil {
		return probe.NewClient(ctx, s, o.Timeout())
	}
	if connectCtx.Err() != nil && r.lastTransient != nil {
		err = r.lastTransient
	}
	if ctx.Err() == nil && errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("%w: no answer within %v", verbs.ErrUnreachable, o.Timeout())
	}
	return nil, err
}
