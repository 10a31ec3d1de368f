//go:build unix

package softiwarp

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/qos"
)

const (
	errRefused          = unix.ECONNREFUSED
	errHostUnreachable  = unix.EHOSTUNREACH
	errNetUnreachable   = unix.ENETUNREACH
	errHostDown         = unix.EHOSTDOWN
	errNetDown          = unix.ENETDOWN
	errTimedOut         = unix.ETIMEDOUT
	errAddrInUse        = unix.EADDRINUSE
	errAddrNotAvailable = unix.EADDRNOTAVAIL
	errAccess           = unix.EACCES
	errAborted          = unix.ECONNABORTED

	canSetClass = true
)

// isReset reports whether err means that the peer reset the connection.
func isReset(err error) bool { return errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPIPE) }

func setClass(fd uintptr, ipv6 bool, class qos.Class) error {
	// An IPv6 socket needs IP_TOS too, for IPv4 peers. Not every system lets it have
	// that option, so only the error of IPV6_TCLASS counts there.
	err := unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_TOS, int(class.TrafficClass()))
	if ipv6 {
		err = unix.SetsockoptInt(int(fd), unix.IPPROTO_IPV6, unix.IPV6_TCLASS, int(class.TrafficClass()))
	}
	return err
}
