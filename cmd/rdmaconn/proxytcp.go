package main

import (
	"errors"
	"net"
	"os"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/base/backlog"
)

// maxDrainAccepts bounds what a tcpListener accepts after Drain, so that clients cannot keep
// it open by refilling its queue. It is above the usual values of net.core.somaxconn.
const maxDrainAccepts = 1 << 16

// A tcpListener is a drainListener for TCP. The kernel resets the connections in the queue
// of a socket that is closed, so this listener empties the queue first.
// Only one goroutine may call Accept.
type tcpListener struct {
	*net.TCPListener
	// drainAccepts counts the calls of Accept since Drain.
	drainAccepts int
}

// Drain implements drainListener. An expired deadline tells Accept, even if it is waiting.
func (l *tcpListener) Drain() error {
	return l.SetDeadline(time.Unix(1, 0))
}

// Accept implements net.Listener.
func (l *tcpListener) Accept() (net.Conn, error) {
	if l.drainAccepts == 0 {
		c, err := l.TCPListener.Accept()
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return c, err
		}
		_ = l.SetDeadline(time.Time{}) // if this fails, so does the next call
	}
	l.drainAccepts++
	if l.drainAccepts > maxDrainAccepts || !backlog.HasQueued(l.TCPListener) {
		l.Close()
	}
	return l.TCPListener.Accept()
}
