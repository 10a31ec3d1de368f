//go:build !linux && !darwin

package softiwarp

import (
	"net"
	"syscall"
)

// newSocket returns a socket that owns c.
func newSocket(c *net.TCPConn, _ syscall.RawConn) (socket, error) {
	return newPortableSocket(newTCPConn(c)), nil
}
