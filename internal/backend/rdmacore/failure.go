package rdmacore

import (
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// These are the causes for a queue pair that stopped without saying why. A more
// specific cause may follow.
var (
	errFlushed = fmt.Errorf("%w: the device stopped the queue pair without a reason, "+
		"as it does when the peer names memory wrongly, or when it cannot send to the peer", verbs.ErrAccess)
	errStreamEnded = fmt.Errorf("%w: it closed the connection, or one end refused the other's request",
		verbs.ErrDisconnected)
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

// completionError returns the cause of a work completion that failed.
func completionError(wc *ffi.WC, iwarp bool, q *quirks) error {
	if q.statusMeansStreamEnded(wc.Status) {
		return errStreamEnded
	}
	switch wc.Status {
	case ffi.WCFlushed:
		if iwarp {
			return errStreamEnded
		}
		return errFlushed
	case ffi.WCRetriesExceeded:
		return fmt.Errorf("%w: no acknowledgement after every retry "+
			"(if only large messages fail, the MTU is smaller somewhere on the path)", verbs.ErrPeerLost)
	case ffi.WCReceiverNotReady:
		return fmt.Errorf("%w: the peer posted no receive within Timers.QP.RNRRetries", verbs.ErrProtocol)
	case ffi.WCRemoteAccess:
		return fmt.Errorf("%w: wrong key, range or right", verbs.ErrAccess)
	case ffi.WCLocalProtection, ffi.WCLocalAccess:
		return fmt.Errorf("%w: local memory was named with a wrong key, range or right", verbs.ErrAccess)
	case ffi.WCLocalLength:
		return fmt.Errorf("%w: a message was too long for its receive", verbs.ErrProtocol)
	case ffi.WCInvalidRequest:
		return fmt.Errorf("%w: invalid request, such as a message too long for its receive", verbs.ErrProtocol)
	case ffi.WCRemoteOperation:
		return fmt.Errorf("%w: the peer could not carry out a request", verbs.ErrProtocol)
	case ffi.WCBadResponse:
		return fmt.Errorf("%w: the peer's answer fits no request", verbs.ErrProtocol)
	}
	report := fmt.Sprintf("work completion status %d, vendor code %#x", wc.Status, wc.VendorErr)
	if wc.Status == ffi.WCLocalOperation {
		report = "it could not send a request (" + report + ")"
	}
	return &deviceError{report}
}

// asyncError returns the cause of an event that names a queue, or nil if the event
// is not a failure.
func asyncError(kind uint32, q *quirks) error {
	if q.eventMeansStreamEnded(kind) {
		return errStreamEnded
	}
	switch kind {
	case ffi.AsyncAccessError:
		return fmt.Errorf("%w: the peer named memory with a wrong key, range or right", verbs.ErrAccess)
	case ffi.AsyncRequestError:
		return fmt.Errorf("%w: the device refused a request of the peer's", verbs.ErrProtocol)
	case ffi.AsyncQPFatal:
		return &deviceError{"a fatal queue pair error: its own fault, the peer's, or on iWARP a timeout of TCP"}
	case ffi.AsyncCQError:
		return &deviceError{"a completion queue overflowed, or could not be written"}
	}
	return nil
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
