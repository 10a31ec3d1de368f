package rdmacore

import (
	"fmt"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
)

// This file says what the connection manager means by the statuses of a dial that failed.

// unreachable includes the text of errno, but does not wrap it, because callers
// would take ETIMEDOUT for a temporary error.
func unreachable(errno syscall.Errno) error {
	if errno == 0 {
		return verbs.ErrUnreachable
	}
	return unreachableFor(errno.Error())
}

func unreachableFor(why string) error { return fmt.Errorf("%w: %s", verbs.ErrUnreachable, why) }

// libraryFailed is the status with which librdmacm turns a resolved address or route
// into an error, when its own query of the identifier fails. It is -1, and no errno.
const libraryFailed = syscall.Errno(1)

var errLibraryQuery = fmt.Errorf("%w: librdmacm could not query the resolved identifier: "+
	"the device may have gone, or the process has changed its user or groups", verbs.ErrNoDevice)

// resolutionError describes a failure to find the route or the neighbour for an address.
func resolutionError(errno syscall.Errno) error {
	switch errno {
	case syscall.ETIMEDOUT:
		return verbs.Transient(unreachableFor("no answer to ARP or neighbour discovery"))
	case syscall.ENODEV:
		// A new address reaches the GID table a moment after its interface has it.
		return verbs.Transient(fmt.Errorf("%w: no port has a GID for the source address", verbs.ErrNoDevice))
	case syscall.ENETUNREACH, syscall.EHOSTUNREACH:
		return unreachableFor("no route from the source address's interface")
	case syscall.EINVAL:
		return unreachableFor("its route is a blackhole, or a link-local address lacks its zone")
	}
	return otherResolutionError(errno)
}

// routeError describes a failure to resolve the route of an address that has been resolved.
// On InfiniBand the subnet administrator is asked. On RoCE nothing is sent.
func routeError(errno syscall.Errno, infiniBand bool) error {
	switch {
	case errno == syscall.ENODEV:
		return verbs.Transient(fmt.Errorf("%w: the source address's interface has gone", verbs.ErrNoDevice))
	case !infiniBand && errno == syscall.EINVAL:
		return fmt.Errorf("%w: the interface's MTU is too small for RoCE", verbs.ErrNoDevice)
	case !infiniBand:
	case errno == syscall.ETIMEDOUT:
		return verbs.Transient(unreachableFor("no answer from the subnet administrator"))
	case errno == syscall.EAGAIN:
		return verbs.Transient(unreachableFor("the port knows no subnet manager"))
	case errno == syscall.EINVAL: // any error status in the administrator's answer
		return unreachableFor("the subnet administrator gave no path: the peer is down or in another partition, " +
			"or the query was refused")
	case errno == syscall.EIO:
		return unreachableFor("the port could not send to the subnet administrator")
	}
	return otherResolutionError(errno)
}

func otherResolutionError(errno syscall.Errno) error {
	switch errno {
	case libraryFailed:
		return errLibraryQuery
	case syscall.ENOMEM:
		return verbs.Transient(fmt.Errorf("the kernel has no memory to resolve with: %w", errno))
	case syscall.ETIMEDOUT, syscall.EAGAIN, syscall.EBUSY, syscall.EINTR:
		return verbs.Transient(unreachable(errno))
	}
	return unreachable(errno)
}

// connectError describes the event that ended a dial on InfiniBand or RoCE.
func connectError(e event) error {
	switch {
	case e.kind == ffi.EventDisconnected:
		return errPeerClosed
	case e.kind == ffi.EventRejected:
		return &verbs.RejectError{Reason: int(e.status), Data: e.data}
	case e.errno() == syscall.ETIMEDOUT: // cm_process_send_error gives this for both
		return unreachableFor("its connection manager did not answer, or the request could not be sent")
	}
	return unreachable(e.errno())
}

// iwarpConnectError describes the event that ended a dial on iWARP. Linux derives the kind
// of event from the driver's error number, so the number is all that there is.
func iwarpConnectError(q cmQuirks, e event) error {
	if e.kind == ffi.EventDisconnected {
		return errPeerClosed
	}
	switch errno := e.errno(); errno {
	case syscall.ECONNREFUSED, syscall.ECONNRESET:
		return iwarpRefusal(q.refusals, e)
	case syscall.ETIMEDOUT, syscall.EBUSY: // qedr gives EBUSY
		return unreachableFor("the device gave up waiting for TCP or for the MPA reply")
	case syscall.EHOSTUNREACH, syscall.ENETUNREACH:
		return unreachable(errno)
	case syscall.EADDRINUSE:
		return portClashError(errno)
	case syscall.ENOMEM: // cxgb4: status2errno, process_mpa_reply
		return fmt.Errorf("%w: the device has no room for a connection, "+
			"or cannot meet the read depth or the ready-to-receive message that the peer chose", verbs.ErrNoQueuePairs)
	case syscall.EINVAL, syscall.EPROTO:
		return mpaReplyError()
	default:
		return fmt.Errorf("the device could not connect: %w", errno)
	}
}

// iwarpRefusal describes an event whose status is ECONNREFUSED or ECONNRESET.
func iwarpRefusal(style refusalStyle, e event) error {
	rejected := &verbs.RejectError{Reason: verbs.RejectApplication, Data: e.data}
	// irdma leaves this end's own private data in the event of a reset.
	noListener := &verbs.RejectError{Reason: verbs.RejectNoListener}
	if e.errno() == syscall.ECONNREFUSED {
		if style == resetIsRejection || style == resetIsRejectionOrClosedPort {
			return fmt.Errorf("%w: the peer's MPA reply asks for markers or a CRC setting that the device lacks",
				verbs.ErrProtocol)
		}
		return rejected
	}
	switch {
	case style == resetIsClosedPort:
		return fmt.Errorf("%w, or what is does not speak iWARP", noListener)
	case style == resetIsAnyFailure:
		return fmt.Errorf("%w, what is does not speak iWARP, or the host was silent for minutes", noListener)
	case len(e.data) > 0:
		return rejected
	case style == resetIsRejectionOrClosedPort:
		return fmt.Errorf("%w, or it rejected the request without data", noListener)
	}
	return errRejectedOrClosed()
}

func errRejectedOrClosed() error {
	return fmt.Errorf("%w, or closed without an MPA reply", &verbs.RejectError{Reason: verbs.RejectApplication})
}

// portClashError is for an iWARP dial whose source port TCP was using. The connection
// manager picks that port without asking TCP, so another try may get a free one.
func portClashError(errno syscall.Errno) error { return verbs.Transient(verbs.NoFreePort(errno)) }

// queryError describes the event that ended a SIDR request.
func queryError(e event) error {
	switch {
	case e.kind == ffi.EventAddrError:
		return fmt.Errorf("%w: the peer's Q_Key is not the one for UDP ports", verbs.ErrProtocol)
	case e.status == mad.SIDRNoListener:
		return &verbs.RejectError{Reason: verbs.RejectNoListener}
	case e.status > 0:
		return &verbs.RejectError{Reason: verbs.RejectApplication, Data: e.data}
	}
	return connectError(e)
}
