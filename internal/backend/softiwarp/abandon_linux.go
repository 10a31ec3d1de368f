package softiwarp

import (
	"syscall"

	"golang.org/x/sys/unix"
)

// stopConnecting makes sure that a socket which is not connected never will be. It
// returns false, and changes nothing, if the socket is connected.
func stopConnecting(raw syscall.RawConn) bool {
	connected := false
	// An error means that the socket is closed, or that it may still connect.
	_ = raw.Control(func(fd uintptr) {
		dropAll := unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}}
		_ = unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &dropAll)
		_, err := unix.Getpeername(int(fd))
		connected = err == nil
		if connected {
			_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_DETACH_FILTER, 0)
		}
	})
	return !connected
}
