//go:build !linux

package softiwarp

import "syscall"

// stopConnecting does nothing here, so a connect may still succeed as it is cancelled.
func stopConnecting(syscall.RawConn) bool { return true }
