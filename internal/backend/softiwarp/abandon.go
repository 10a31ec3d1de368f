package softiwarp

import (
	"context"
	"errors"
	"io"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
)

// The functions in this file keep a dial that is cancelled from closing its connection
// at a moment that harms siw. Until siw has accepted a connection, it takes that
// connection's end for the end of its listening socket, and stops listening. Between its
// Reply and the first FPDU, a reset trips an assertion in the kernel, and so does a FIN
// that arrives before rdma_accept has returned.

// maxAbandonedWait bounds how long after it opened a connection is kept for siw's sake,
// as does half of the failure timeout.
const maxAbandonedWait = 5 * time.Second

// abandoned holds one value for each connection that waits in closeAfterReply. Past
// its capacity they are closed at once, so that they cannot use up the descriptors.
var abandoned = make(chan struct{}, 256)

// A connectGuard keeps a cancellation from ending a TCP connect that has succeeded,
// and whose goroutine has yet to notice.
type connectGuard struct {
	ctx    context.Context
	socket atomic.Pointer[syscall.RawConn]
}

// watch gives the guard the socket that is about to connect.
// It fails if the context has ended, because the guard may then have missed the socket.
func (g *connectGuard) watch(raw syscall.RawConn) error {
	g.socket.Store(&raw)
	return g.ctx.Err()
}

// context returns a context that ends with ctx, unless the socket has connected by
// then. The caller calls stop when the connect has returned.
func (g *connectGuard) context(ctx context.Context) (guarded context.Context, stop func()) {
	g.ctx = ctx
	if ctx.Err() != nil {
		return ctx, func() {}
	}
	guarded, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stopWatching := context.AfterFunc(ctx, func() {
		if raw := g.socket.Load(); raw == nil || stopConnecting(*raw) {
			cancel()
		}
	})
	return guarded, func() {
		stopWatching()
		cancel()
	}
}

// closeAfterReply closes c, from which received has been read so far. It does so in the
// background, once a Reply shows that this is safe or the peer closes, or else at until.
func closeAfterReply(c socket, received io.Reader, until time.Time) {
	select {
	case abandoned <- struct{}{}:
	default:
		c.Close()
		return
	}
	go func() {
		defer func() { <-abandoned }()
		defer c.Close()
		in := deadlineReader{c, until}
		reply, err := readHandshake(io.MultiReader(received, in), true)
		if err == nil && !reply.Reject && reply.RTR&mpa.SendRTR == 0 { // siw never names that message
			_, _ = io.Copy(io.Discard, in) // unread input would turn the FIN into a reset
		}
	}()
}

// A deadlineReader reads until its own deadline. A cancellation sets the socket's
// deadline too, and may do so late.
type deadlineReader struct {
	socket
	deadline time.Time
}

func (r deadlineReader) Read(b []byte) (int, error) {
	for {
		_ = r.SetDeadline(r.deadline) // if this fails, so does the read
		n, err := r.socket.Read(b)
		if n > 0 || !errors.Is(err, os.ErrDeadlineExceeded) || !time.Now().Before(r.deadline) {
			return n, err
		}
	}
}
