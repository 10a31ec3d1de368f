package softiwarp

import (
	"net"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backlog"
)

// maxBacklogPolls is how often awaitBacklog sleeps for a millisecond. New clients could
// otherwise keep it waiting for ever.
const maxBacklogPolls = 5000

// awaitBacklog waits until the connections in the kernel's accept queue are half-open. Their
// clients take them for open, and may have sent data. It leaves an adopted socket alone,
// since its queue may be shared with another process.
func (l *listener) awaitBacklog() {
	if l.config.TCP.Adopted != nil {
		return
	}
	tcp := l.tcp.(*net.TCPListener)
	for i := 0; i < maxBacklogPolls && backlog.HasQueued(tcp); i++ {
		time.Sleep(time.Millisecond)
	}
	// acceptLoop sees the deadline only when it has dealt with the last connection.
	if tcp.SetDeadline(time.Unix(1, 0)) != nil {
		return // the socket is closed
	}
	select {
	case <-l.caughtUp:
	case <-l.ctx.Done():
	}
}

// reportCaughtUp is acceptLoop's answer to the deadline that awaitBacklog has set.
func (l *listener) reportCaughtUp() {
	_ = l.tcp.(*net.TCPListener).SetDeadline(time.Time{}) // if this fails, so does Accept
	select {
	case l.caughtUp <- struct{}{}:
	default:
	}
}
