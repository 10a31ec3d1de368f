package main

import (
	"errors"
	"net"
	"syscall"

	"github.com/rdmaconn/rdmaconn/conn"
)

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

// resetByDefault makes a socket end with a reset, even if a cancelled dial or the
// process's death closes it.
func resetByDefault(_, _ string, raw syscall.RawConn) error { return setResetOnClose(raw, true) }

// resetOnDeath makes the death of the process look like a failure to the peer of c, until
// undo is called. Only a plain connection needs that: the kernel would end it in good order.
func resetOnDeath(c *conn.Conn) (undo func() error) {
	raw, err := c.SyscallConn()
	if err != nil || c.Info().Network != "tcp" {
		return func() error { return nil }
	}
	_ = setResetOnClose(raw, true) // if this fails, so does the next call on c
	return func() error { return setResetOnClose(raw, false) }
}

// setResetOnClose sets SO_LINGER to zero, or turns it off.
func setResetOnClose(raw syscall.RawConn, on bool) error {
	var linger syscall.Linger
	if on {
		linger.Onoff = 1
	}
	var setErr error
	err := raw.Control(func(fd uintptr) { setErr = setLinger(syscall.SetsockoptLinger, fd, &linger) })
	return errors.Join(err, setErr)
}

// setLinger is generic because the type of a descriptor in syscall.SetsockoptLinger differs
// between systems.
func setLinger[FD ~int | ~uintptr](set func(FD, int, int, *syscall.Linger) error, fd uintptr, l *syscall.Linger) error {
	return set(FD(fd), syscall.SOL_SOCKET, syscall.SO_LINGER, l)
}
