package rdmacore

import (
	"fmt"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// This file translates the failures that a device reports of its queues.

// These are the causes for a queue pair that stopped without saying why. A more
// specific cause may follow.
var (
	errFlushed = fmt.Errorf("%w: the device stopped the queue pair without a reason, "+
		"as it does when the peer names memory wrongly, or when it cannot send to the peer", verbs.ErrAccess)
	errStreamEnded = fmt.Errorf("%w: it closed the connection, or one end refused the other's request",
		verbs.ErrDisconnected)
)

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
	case ffi.WCRetriesExceeded, ffi.WCResponseTimeout:
		return fmt.Errorf("%w: no acknowledgement after every retry "+
			"(if only large messages fail, the MTU is smaller somewhere on the path)", verbs.ErrPeerLost)
	case ffi.WCReceiverNotReady:
		return fmt.Errorf("%w: the peer posted no receive within Timers.QP.RNRRetries", verbs.ErrProtocol)
	case ffi.WCRemoteAccess:
		return fmt.Errorf("%w: wrong key, range or right", verbs.ErrAccess)
	case ffi.WCLocalProtection, ffi.WCLocalAccess:
		// A receive fails in this way for the peer's Write with immediate data, and on
		// irdma and cxgb4 any request may, for any Write of the peer's.
		return fmt.Errorf("%w: this end or the peer named local memory with a wrong key, range or right",
			verbs.ErrAccess)
	case ffi.WCBindError: // no window is ever bound, but cxgb4 reports a refused invalidation so
		return fmt.Errorf("%w: the peer tried to invalidate a key", verbs.ErrAccess)
	case ffi.WCLocalLength:
		return fmt.Errorf("%w: a message was too long for its receive, or a request for its memory or the port",
			verbs.ErrProtocol)
	case ffi.WCInvalidRequest, ffi.WCInvalidRead:
		return fmt.Errorf("%w: invalid request: a message too long for its receive, too many Reads at once, "+
			"or an operation that is not allowed", verbs.ErrProtocol)
	case ffi.WCRemoteOperation, ffi.WCRemoteAbort:
		return fmt.Errorf("%w: the peer could not carry out a request", verbs.ErrProtocol)
	case ffi.WCBadResponse:
		return fmt.Errorf("%w: the peer's answer fits no request", verbs.ErrProtocol)
	}
	report := fmt.Sprintf("work completion status %d, vendor code %#x", wc.Status, wc.VendorErr)
	switch {
	case wc.Status == ffi.WCLocalOperation:
		report = "it could not send a request (" + report + ")"
	case wc.Status == ffi.WCFatal && iwarp: // cxgb4 gives this for every fault of MPA, DDP and RDMAP
		report = "a damaged or forbidden frame, or a fault of its own (" + report + ")"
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
