//go:build !linux

package bench

import (
	"errors"
	"syscall"
)

// UseCongestionControl returns the Control function of a TCP dialer or listener
// that uses the named algorithm, or the system's if name is empty.
func UseCongestionControl(name string) func(_, _ string, c syscall.RawConn) error {
	if name == "" {
		return nil
	}
	return func(string, string, syscall.RawConn) error {
		return errors.New("congestion control can be chosen only on Linux")
	}
}
