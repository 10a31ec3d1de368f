package conn

import (
	"io"
	"net"
	"net/netip"

	"github.com/rdmaconn/rdmaconn/internal/dial"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/provider"
)

// The kinds of failure, for [errors.Is]. None is a timeout or temporary.
var (
	// ErrNoDevice means that nothing on this host can reach the address over
	// the network asked for. The message says what is missing.
	ErrNoDevice = verbs.ErrNoDevice
	// ErrUnreachable means that the peer could not be found or did not answer.
	// It also matches syscall.EHOSTUNREACH.
	ErrUnreachable = verbs.ErrUnreachable
	// ErrNoListener means that the peer's host answered, but nothing listens on
	// the port. It is a [RejectError], and so also matches syscall.ECONNREFUSED.
	ErrNoListener = verbs.ErrNoListener
	// ErrRejected means that the peer's application refused the connection.
	// It is a [RejectError], and so also matches syscall.ECONNREFUSED.
	ErrRejected = verbs.ErrRejected
	// ErrBusy means that the listener had no room for the connection, for as long as
	// the dial tried. It is a [RejectError], and so also matches ErrRejected and
	// syscall.ECONNREFUSED.
	ErrBusy = verbs.ErrBusy
	// ErrPeerLost means that the peer of an open connection stopped answering
	// or disappeared. It also matches syscall.ECONNRESET.
	ErrPeerLost = verbs.ErrPeerLost
	// ErrDisconnected means that an [Endpoint]'s peer ended the connection. The wire
	// does not say whether the peer's program closed it, or exited and its kernel
	// cleaned up. It also matches syscall.ECONNRESET.
	ErrDisconnected = verbs.ErrDisconnected
	// ErrDeviceRemoved means that the connection's device was removed. It also
	// matches syscall.ENODEV.
	ErrDeviceRemoved = verbs.ErrDeviceRemoved
	// ErrNoMemory means that the process has reached its limit on locked memory,
	// which RDMA buffers count against. It is a [MemoryLimitError], and also
	// matches syscall.ENOMEM.
	ErrNoMemory = verbs.ErrNoMemory
	// ErrNoQueuePairs means that the device, or the process's cgroup, has run
	// out of queue pairs. Each connection needs one.
	ErrNoQueuePairs = verbs.ErrNoQueuePairs
	// ErrAccess means that one end tried to use the other's memory with a wrong
	// key, out of range or without permission. It also matches syscall.EACCES.
	ErrAccess = verbs.ErrAccess
	// ErrProtocol means that the peer sent something damaged or forbidden, or
	// reports that this end did.
	ErrProtocol = verbs.ErrProtocol
	// ErrStalePath means that a path found earlier no longer exists.
	ErrStalePath = verbs.ErrStalePath
	// ErrForeignDomain means that a [Domain] belongs to another device than the one
	// that the connection would use.
	ErrForeignDomain = verbs.ErrForeignDomain
)

// A RejectError is a peer's refusal to connect, with its reason and private data.
type RejectError = provider.RejectError

// A MemoryLimitError means that registering memory would exceed the limit on
// locked memory.
type MemoryLimitError = provider.MemoryLimitError

// A SizeError means that a message or private data is too long.
type SizeError = provider.SizeError

// A StageError says at which stage of opening a connection a failure happened.
type StageError = provider.StageError

// An Attempt is one way of connecting or listening, and its result.
type Attempt struct {
	Provider provider.Provider
	// Addr is the address dialed or listened on.
	Addr netip.AddrPort
	// Err is why the attempt failed, or was not made.
	Err error
}

// String describes the attempt in one line.
func (a Attempt) String() string { return dial.Attempt(a).String() }

func publicAttempts(attempts []dial.Attempt) []Attempt {
	converted := make([]Attempt, len(attempts))
	for i, a := range attempts {
		converted[i] = Attempt(a)
	}
	return converted
}

// An AttemptsError says why every way of dialing or listening failed.
//
// It unwraps to the most informative of their errors. For example, a refusal
// through one provider hides a lack of answer through another, and any other error
// hides [ErrNoDevice].
type AttemptsError struct {
	Attempts []Attempt
}

// Error gives the first few causes, the most informative first, each with the attempts
// that had it. It leaves out providers that have no device, unless there are no others.
func (e *AttemptsError) Error() string { return e.internal().Error() }

// Unwrap returns the most informative errors.
func (e *AttemptsError) Unwrap() []error { return e.internal().Unwrap() }

// Timeout reports whether the caller's deadline ended the attempts.
func (e *AttemptsError) Timeout() bool { return e.internal().Timeout() }

func (e *AttemptsError) internal() dial.AttemptsError {
	attempts := make(dial.AttemptsError, len(e.Attempts))
	for i, a := range e.Attempts {
		attempts[i] = dial.Attempt(a)
	}
	return attempts
}

// publicError converts an error of package dial or listen to the type that callers
// can match.
func publicError(err error) error {
	if attempts, ok := err.(dial.AttemptsError); ok { //nolint:errorlint // it is never wrapped
		return &AttemptsError{Attempts: publicAttempts(attempts)}
	}
	return err
}

// opError wraps err in a net.OpError, as all of this package's errors but io.EOF are.
// Callers must not wrap os.ErrDeadlineExceeded first: net/http and crypto/tls would
// then take an expired deadline for a dead connection.
func opError(op, network string, source, addr net.Addr, err error) error {
	if err == nil || err == io.EOF {
		return err
	}
	return &net.OpError{Op: op, Net: network, Source: source, Addr: addr, Err: err}
}
