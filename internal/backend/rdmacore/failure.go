package rdmacore

import (
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// callError describes a failed call.
func callError(call string, errno syscall.Errno) error {
	if errno == syscall.ETIMEDOUT { // not wrapped, because callers would take it for a temporary error
		return fmt.Errorf("%s: %s", call, errno.Error())
	}
	return fmt.Errorf("%s: %w", call, errno)
}

// noAnswerError wraps kind, for a peer that was silent for the failure timeout.
func noAnswerError(kind error, timeout time.Duration) error {
	return fmt.Errorf("%w: no answer within the failure timeout of %v", kind, timeout)
}

// A deviceError is a failure that the device does not explain.
type deviceError struct{ report string }

func (e *deviceError) Error() string {
	return fmt.Sprintf("%v: the device reported: %s", verbs.ErrProtocol, e.report)
}

func (e *deviceError) Unwrap() error { return verbs.ErrProtocol }

// A localFault is a change on this host that ended a connection.
type localFault string

func localFaultf(format string, args ...any) error { return localFault(fmt.Sprintf(format, args...)) }

func (f localFault) Error() string { return verbs.ErrPeerLost.Error() + ": " + string(f) }
func (localFault) Unwrap() error   { return verbs.ErrPeerLost }

// mayBeLocalFault reports whether cause is one that a localFault could be behind.
func mayBeLocalFault(cause error) bool {
	return isUnexplained(cause) || errors.Is(cause, verbs.ErrPeerLost)
}

func isUnexplained(err error) bool {
	_, ok := errors.AsType[*deviceError](err)
	return ok || err == errFlushed
}

// moreSpecific reports whether next should replace cause, which came first. One
// fault is reported by completions, by device events and by the connection
// manager, in any order.
func moreSpecific(next, cause error) bool { return specificity(next) > specificity(cause) }

func specificity(err error) int {
	_, local := errors.AsType[localFault](err)
	switch {
	case errors.Is(err, verbs.ErrDisconnected):
		return 0
	case isUnexplained(err):
		return 1
	case local:
		return 3
	case errors.Is(err, verbs.ErrDeviceRemoved):
		return 4
	}
	return 2
}
