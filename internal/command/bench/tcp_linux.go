package bench

import (
	"errors"
	"os"
	"syscall"
)

// UseCongestionControl returns the Control function of a TCP dialer or listener
// that uses the named algorithm, or the system's if name is empty.
func UseCongestionControl(name string) func(_, _ string, c syscall.RawConn) error {
	if name == "" {
		return nil
	}
	return func(_, _ string, c syscall.RawConn) error {
		var setErr error
		err := c.Control(func(fd uintptr) {
			setErr = syscall.SetsockoptString(int(fd), syscall.IPPROTO_TCP, syscall.TCP_CONGESTION, name)
		})
		return errors.Join(err, os.NewSyscallError("set congestion control "+name, setErr))
	}
}
