package softiwarp

import (
	"errors"
	"net"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/base/tcpsock"
)

// A tcpConn is an open TCP connection. One from an adopted listener may be wrapped, as
// for the PROXY protocol. The wrapper may hold input and count connections, so data,
// addresses and Close always go through it, and only the rest goes to the socket.
type tcpConn struct {
	net.Conn
	// socket is the connection beneath the wrapper, or nil if the wrapper hides it.
	socket tcpsock.Socket
}

func newTCPConn(c net.Conn) tcpConn { return tcpConn{c, tcpsock.Find(c)} }

func (c tcpConn) isWrapped() bool {
	_, bare := c.Conn.(*net.TCPConn)
	return !bare
}

// mayHideProxy reports whether c's addresses may be other than its socket's.
func (c tcpConn) mayHideProxy() bool {
	socket, found := c.socket.(*net.TCPConn)
	return !found || addrOf(c.RemoteAddr()) != addrOf(socket.RemoteAddr())
}

// isIPv6 reports whether the socket, which c must have, is connected over IPv6.
func (c tcpConn) isIPv6() bool { return addrOf(c.socket.LocalAddr()).Addr().Is6() }

// raw gives access to the socket's descriptor. Without a socket, each use of it fails.
func (c tcpConn) raw() syscall.RawConn {
	if c.socket == nil {
		return hiddenSocket{}
	}
	raw, err := c.socket.SyscallConn()
	if err != nil {
		return hiddenSocket{}
	}
	return raw
}

// CloseWrite sends TCP's FIN.
func (c tcpConn) CloseWrite() error {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	if c.socket == nil {
		return errHiddenSocket
	}
	return c.socket.CloseWrite()
}

func (c tcpConn) setKeepAlive(config net.KeepAliveConfig) error {
	if c.socket == nil {
		return errHiddenSocket
	}
	return c.socket.SetKeepAliveConfig(config)
}

func (c tcpConn) resetOnClose() {
	if c.socket != nil {
		_ = c.socket.SetLinger(0)
	}
}

var errHiddenSocket = errors.New("the adopted listener's connections give no access to their sockets")

// A hiddenSocket is the syscall.RawConn of a connection that gives no access to its own.
type hiddenSocket struct{}

func (hiddenSocket) Control(func(uintptr)) error    { return errHiddenSocket }
func (hiddenSocket) Read(func(uintptr) bool) error  { return errHiddenSocket }
func (hiddenSocket) Write(func(uintptr) bool) error { return errHiddenSocket }
