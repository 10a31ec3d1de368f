package rdmacore

import (
	"errors"
	"fmt"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A flushed queue pair has stopped without saying why. A better cause may follow.
var (
	errFlushed = fmt.Errorf("%w: the device stopped the queue pair without a reason, "+
		"as it does when the peer names memory wrongly", verbs.ErrAccess)
	errStreamEnded = fmt.Errorf("%w: it closed the connection, or one end refused the other's request", verbs.ErrDisconnected)
)

// siw reports the end of its socket, if that comes while it is sending, as a fault
// of its own or of the peer's, even when all has been sent.

// completionError returns the cause behind a work completion that failed.
func completionError(wc *ibvWC, iwarp, siw bool) error {
	switch wc.status {
	case wcLocalOperation:
		if siw {
			return errStreamEnded
		}
	case wcFlushed:
		if iwarp {
			return errStreamEnded
		}
		return errFlushed
	case wcRetriesExceeded:
		return fmt.Errorf("%w: no acknowledgement after every retry "+
			"(if only large messages fail, the MTU is smaller somewhere on the path)", verbs.ErrPeerLost)
	case wcReceiverNotReady:
		return fmt.Errorf("%w: the peer posted no receive within Timers.QP.RNRRetries", verbs.ErrProtocol)
	case wcRemoteAccess:
		return fmt.Errorf("%w: wrong key, range or right", verbs.ErrAccess)
	case wcLocalProtection, wcLocalAccess:
		return fmt.Errorf("%w: local memory was named with a wrong key, range or right", verbs.ErrAccess)
	case wcLocalLength:
		return fmt.Errorf("%w: a message was too long for its receive", verbs.ErrProtocol)
	case wcInvalidRequest:
		return fmt.Errorf("%w: invalid request, such as a message too long for its receive", verbs.ErrProtocol)
	case wcRemoteOperation:
		return fmt.Errorf("%w: the peer could not carry out a request", verbs.ErrProtocol)
	case wcBadResponse:
		return fmt.Errorf("%w: the peer's answer fits no request", verbs.ErrProtocol)
	}
	return &deviceError{fmt.Sprintf("work completion status %d, vendor code %#x", wc.status, wc.vendorErr)}
}

// asyncError returns the cause behind an event that names a queue, or nil if
// the event is no failure.
func asyncError(kind uint32, siw bool) error {
	if siw && (kind == asyncQPFatal || kind == asyncRequestError) {
		return errStreamEnded
	}
	switch kind {
	case asyncAccessError:
		return fmt.Errorf("%w: the peer named memory with a wrong key, range or right", verbs.ErrAccess)
	case asyncRequestError:
		return fmt.Errorf("%w: the device refused a request of the peer's", verbs.ErrProtocol)
	case asyncQPFatal:
		return &deviceError{"fatal queue pair error"}
	case asyncCQError:
		return &deviceError{"completion queue overrun"}
	}
	return nil
}

// A deviceError is a failure that the device does not explain.
type deviceError struct{ report string }

func (e *deviceError) Error() string {
	return fmt.Sprintf("%v: the device reported: %s", verbs.ErrProtocol, e.report)
}

func (e *deviceError) Unwrap() error { return verbs.ErrProtocol }

// explains reports whether next says more than cause, which came first. One
// fault reaches us by three routes, completions, device events and the
// connection manager, in any order.
func explains(next, cause error) bool { return rank(next) > rank(cause) }

func rank(err error) int {
	_, vague := errors.AsType[*deviceError](err)
	switch {
	case errors.Is(err, verbs.ErrDisconnected):
		return 0
	case err == errFlushed || vague:
		return 1
	case errors.Is(err, verbs.ErrDeviceRemoved):
		return 3
	}
	return 2
}
