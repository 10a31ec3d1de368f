// Package tcpsock finds the TCP socket beneath a connection's wrappers.
package tcpsock

import (
	"net"
	"syscall"
)

// A Socket has the methods of a *net.TCPConn.
type Socket interface {
	net.Conn
	syscall.Conn
	CloseRead() error
	CloseWrite() error
	SetLinger(sec int) error
	SetNoDelay(noDelay bool) error
	SetKeepAliveConfig(config net.KeepAliveConfig) error
	SetReadBuffer(bytes int) error
	SetWriteBuffer(bytes int) error
}

// maxWrappers bounds the search for a socket, in case wrappers return each other.
const maxWrappers = 8

// Find returns c or the first connection inside it that is a Socket, or else nil.
// It knows the methods by which crypto/tls and go-proxyproto give what they wrap.
func Find(c net.Conn) Socket {
	for range maxWrappers {
		switch wrapper := c.(type) {
		case Socket:
			return wrapper
		case interface{ NetConn() net.Conn }:
			c = wrapper.NetConn()
		case interface{ Raw() net.Conn }:
			c = wrapper.Raw()
		default:
			return nil
		}
	}
	return nil
}
