//go:build !linux && !darwin

package softiwarp

import (
	"net"
	"syscall"
)

// newSocket takes over c.
func newSocket(c *net.TCPConn, raw syscall.RawConn) (socket, error) {
	return newPortableSocket(c, raw), nil
}
