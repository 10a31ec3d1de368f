package conn

import (
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/listen"
)

// A Listener accepts streams. It implements [net.Listener].
//
// As with TCP, a connection is complete before it is accepted, and a handshake
// that fails never makes Accept fail.
type Listener struct {
	streams *listen.StreamListener[*Conn]
	network string
	addr    net.Addr
	record  *record
}

// newListener wraps streams, and adds it to the process's sockets.
func newListener(network string, streams *listen.StreamListener[*Conn], addr net.Addr) *Listener {
	rec := &record{source: listenerSource{KindListener, streams}, local: addr}
	process.add(rec)
	return &Listener{streams: streams, network: network, addr: addr, record: rec}
}

// Accept waits for the next connection, a [*Conn].
//
// While clients are kept waiting because no file descriptor is free, Accept fails with
// syscall.EMFILE or ENFILE. As in package net, that error is temporary.
func (l *Listener) Accept() (net.Conn, error) {
	c, err := l.AcceptStream()
	if err != nil {
		return nil, err
	}
	return c, nil
}

// AcceptStream is like [Listener.Accept], and returns the concrete type.
func (l *Listener) AcceptStream() (*Conn, error) {
	c, err := l.streams.Accept()
	return c, l.opError("accept", err)
}

// SetDeadline makes Accept fail with a timeout from t on, or never if t is zero.
func (l *Listener) SetDeadline(t time.Time) error { return l.opError("set", l.streams.SetDeadline(t)) }

// Addr returns the address and port listened on, a [*net.TCPAddr].
func (l *Listener) Addr() net.Addr { return l.addr }

// File returns a copy of the listening TCP socket, as [net.TCPListener.File] does. Another
// process can take it over with [net.FileListener] and [ListenConfig.Adopt]. Adapters' ports
// are no part of it.
//
// File fails with [errors.ErrUnsupported] unless the listener has exactly one TCP socket, as
// it does with PlainTCP, or if an adopted listener has no such method.
func (l *Listener) File() (*os.File, error) {
	tcp, err := tcpListenerAs[interface{ File() (*os.File, error) }](l)
	if err != nil {
		return nil, l.opError("file", err)
	}
	l.streams.ShareTCP()
	return keepNonblocking(tcp.File())
}

// SyscallConn gives access to the listening TCP socket, as [net.TCPListener.SyscallConn]
// does. It fails where [Listener.File] would.
func (l *Listener) SyscallConn() (syscall.RawConn, error) {
	tcp, err := tcpListenerAs[syscall.Conn](l)
	if err != nil {
		return nil, l.opError("raw-control", err)
	}
	return tcp.SyscallConn()
}

// tcpListenerAs returns what listens on l's TCP port, if that has the methods of T.
func tcpListenerAs[T any](l *Listener) (T, error) {
	tcp, err := l.streams.TCP()
	methods, ok := tcp.(T)
	if err == nil && !ok {
		err = fmt.Errorf("%w: the adopted listener is a %T, which hides its socket", errors.ErrUnsupported, tcp)
	}
	return methods, err
}

// Bindings lists the providers and addresses that the listener serves now. It also
// lists those that it cannot serve, with their Err set. Shared memory is reached by
// way of iWARP's bindings, and is listed only if there are none.
func (l *Listener) Bindings() []Attempt { return publicAttempts(l.streams.Bindings()) }

// Close frees the port and drops the connections that have not been accepted.
// Accepted connections stay open, but can no longer replace a path that they lose:
// see [Listener.Graceful]. A second Close fails, but it too returns only once the
// port is free.
//
// With PlainTCP, or after Adopt, Close stops listening on TCP at once, but gives Accept up to
// about 250 ms to return the clients that have connected. A silent one may have been waiting
// for PlainTCPWait.
func (l *Listener) Close() error {
	defer process.remove(l.record)
	return l.opError("close", l.streams.Close())
}

// Drain refuses new connections, and returns at once. Accept goes on to return those that
// are queued or in their handshake, and then fails with [net.ErrClosed]. As with
// [Listener.Graceful], the port is kept until Close. But a TCP socket that was adopted, or
// passed on by [Listener.File], is closed now, so that new clients go to its other holder.
func (l *Listener) Drain() error { return l.opError("close", l.streams.Drain()) }

// Graceful returns l for a server that closes its listener when a graceful shutdown
// begins, as [net/http.Server.Shutdown] does.
//
// Closing the result ends Accept, drops the connections that have not been accepted,
// and makes new dials fail with [ErrNoListener]. But l keeps its port, so that accepted
// connections can still replace a path that they lose. Close l itself to free the port.
func (l *Listener) Graceful() net.Listener { return gracefulListener{l} }

type gracefulListener struct{ *Listener }

func (g gracefulListener) Close() error { return g.opError("close", g.streams.StopAccepting()) }

func (l *Listener) opError(op string, err error) error {
	return opError(op, l.network, nil, l.addr, err)
}
