package softiwarp

import (
	"errors"
	"time"

	"golang.org/x/sys/windows"

	"github.com/rdmaconn/rdmaconn/qos"
)

const (
	errRefused          = windows.WSAECONNREFUSED
	errHostUnreachable  = windows.WSAEHOSTUNREACH
	errNetUnreachable   = windows.WSAENETUNREACH
	errHostDown         = windows.WSAEHOSTDOWN
	errNetDown          = windows.WSAENETDOWN
	errTimedOut         = windows.WSAETIMEDOUT
	errAddrInUse        = windows.WSAEADDRINUSE
	errAddrNotAvailable = windows.WSAEADDRNOTAVAIL
	errAccess           = windows.WSAEACCES
	errAborted          = windows.WSAECONNABORTED

	// Windows accepts IP_TOS and ignores it. Only its QoS policy sets the DSCP.
	canSetClass = false
)

// isReset reports whether err means that the peer reset the connection. Winsock says that
// the connection was aborted if the reset answers a write to a peer that has closed.
func isReset(err error) bool {
	return errors.Is(err, windows.WSAECONNRESET) || errors.Is(err, windows.ERROR_NETNAME_DELETED) ||
		errors.Is(err, errAborted) || errors.Is(err, windows.ERROR_CONNECTION_ABORTED)
}

func setClass(uintptr, bool, qos.Class) error { return nil }

// limitRetransmission makes TCP fail the connection once data has gone
// unacknowledged for limit.
func limitRetransmission(fd uintptr, limit time.Duration) error {
	return windows.SetsockoptInt(windows.Handle(fd), windows.IPPROTO_TCP, windows.TCP_MAXRT, int(limit/time.Second))
}

func maxSegment(fd uintptr) (int, error) {
	return windows.GetsockoptInt(windows.Handle(fd), windows.IPPROTO_TCP, windows.TCP_MAXSEG)
}
