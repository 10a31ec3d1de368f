package verbs

import (
	"context"
	"errors"
	"net"
)

// A TCPProvider is a Provider with the OverTCP trait that can also reach a server which
// speaks no RDMA. Both methods open a TCP connection of their own, with the class and the
// Control of o, and fail to connect with the same errors as a queue pair.
type TCPProvider interface {
	Provider

	// DialPlain opens a connection on which it sends nothing.
	DialPlain(ctx context.Context, q Query, o Options) (net.Conn, error)

	// CheckPort asks what kind of server has the port, in a way that an iWARP listener
	// answers without its application. It returns nil for such a listener. For any other
	// server the error matches ErrOtherProtocol, ErrHungUp or ErrSilent. Apart from TCP's
	// own handshake, it takes a fifth of the failure timeout and four round trips at most.
	CheckPort(ctx context.Context, q Query, o Options) error
}

// These say what a TCP server did in place of answering an MPA Request. An error that
// matches one has its own text and kind.
var (
	ErrOtherProtocol = errors.New("the server answered in another protocol")
	ErrHungUp        = errors.New("the server closed the connection without an answer")
	ErrSilent        = errors.New("the server did not answer")
)

// ErrOnlyPlain matches the refusal of a listener that serves only plain clients on its TCP port.
var ErrOnlyPlain = errors.New("the listener's network, Backend or Providers leave out software iWARP, " +
	"so its TCP port serves only plain TCP")

// OtherProtocol makes err match ErrOtherProtocol. Its text stays the same.
func OtherProtocol(err error) error { return &annotated{err: err, kind: ErrOtherProtocol} }

// ErrPlainServer matches the cause of a Connect's context if that was ended because the port
// has been found to have a plain server.
var ErrPlainServer = errors.New("the server is plain")
