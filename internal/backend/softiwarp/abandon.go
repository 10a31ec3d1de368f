package softiwarp

import (
	"context"
	"errors"
	"os"
	"sync/atomic"
	"syscall"
	"time"
)

// Until siw has accepted a TCP connection, it takes that connection's end for the end
// of its listening socket. It then stops listening and tells nobody. The functions in
// this file keep a dial that is cancelled from closing its connection so early.

// maxAbandonedWait bounds how long after it opened a connection is kept for siw's sake,
// as does half of the failure timeout.
const maxAbandonedWait = 5 * time.Second

// abandoned holds one value for each connection that waits in closeAfterReply. Past
// its capacity they are closed at once, so that they cannot use up the descriptors.
var abandoned = make(chan struct{}, 256)

// A connectGuard keeps a cancellation from ending a TCP connect that has succeeded,
// and whose goroutine has yet to notice.
type connectGuard struct{ socket atomic.Pointer[tcpState] }

// watch gives the guard the socket that is about to connect.
func (g *connectGuard) watch(raw syscall.RawConn) { g.socket.Store(&tcpState{raw}) }

// context returns a context that ends with ctx, unless the socket has connected by
// then. The caller calls stop when the connect has returned.
func (g *connectGuard) context(ctx context.Context) (guarded context.Context, stop func()) {
	if ctx.Err() != nil {
		return ctx, func() {}
	}
	guarded, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stopWatching := context.AfterFunc(ctx, func() {
		if !g.connected() {
			cancel()
		}
	})
	return guarded, func() {
		stopWatching()
		cancel()
	}
}

// connected is false on a system that cannot tell.
func (g *connectGuard) connected() bool {
	socket := g.socket.Load()
	if socket == nil {
		return false
	}
	info, err := socket.tcpInfo()
	return err == nil && info.roundTrip > 0
}

// closeAfterReply closes c, whose Request has no Reply yet. It does so in the
// background, once the peer has sent something or closed, and at the latest at until.
func closeAfterReply(c socket, until time.Time) {
	select {
	case abandoned <- struct{}{}:
	default:
		c.Close()
		return
	}
	go func() {
		defer func() { <-abandoned }()
		defer c.Close()
		// The cancellation sets a deadline of its own, which may come after this one.
		err := os.ErrDeadlineExceeded
		for errors.Is(err, os.ErrDeadlineExceeded) && time.Now().Before(until) {
			_ = c.SetDeadline(until) // if this fails, so does the read
			_, err = c.Read(make([]byte, 1))
		}
	}()
}
