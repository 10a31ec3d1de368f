package main

import (
	"errors"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/conn"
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
	if l.drainAccepts > maxDrainAccepts || !hasQueued(l.TCPListener) {
		l.Close()
	}
	return l.TCPListener.Accept()
}

// resetByDefault makes a socket end with a reset, even if a cancelled dial or the
// process's death closes it.
func resetByDefault(_, _ string, raw syscall.RawConn) error {
	var setErr error
	err := raw.Control(func(fd uintptr) { setErr = noLinger(syscall.SetsockoptLinger, fd) })
	return errors.Join(err, setErr)
}

// noLinger sets SO_LINGER to zero. It is generic because the type of a descriptor in
// syscall.SetsockoptLinger differs between systems.
func noLinger[FD ~int | ~uintptr](set func(FD, int, int, *syscall.Linger) error, fd uintptr) error {
	return set(FD(fd), syscall.SOL_SOCKET, syscall.SO_LINGER, &syscall.Linger{Onoff: 1})
}

// reset closes c so that its peer gets an error, and not the end of the stream.
func reset(c net.Conn) {
	switch c := c.(type) {
	case *conn.Conn:
		c.Abort()
	case *net.TCPConn:
		_ = c.SetLinger(0) // this fails only if the connection has failed
		c.Close()
	}
}
