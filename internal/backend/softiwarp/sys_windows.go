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

	// Windows takes IP_TOS and ignores it: the DSCP is for its QoS policy.
	canSetClass = false
)

func isReset(err error) bool {
	return errors.Is(err, windows.WSAECONNRESET) || errors.Is(err, windows.ERROR_NETNAME_DELETED)
}

func setClass(uintptr, bool, qos.Class) error { return nil }

func limitRetransmission(fd uintptr, s schedule) error {
	return windows.SetsockoptInt(windows.Handle(fd), windows.IPPROTO_TCP, windows.TCP_MAXRT, int(s.retransmit/time.Second))
}
