package conn

import (
	"context"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// HasSocket reports whether c, as passed to the Control function of a [Dialer] or a
// [ListenConfig], is a socket. It is false for adapters and for software RoCE.
//
// Those are not used if Control calls a method of c, because a socket option can be a
// restriction, as SO_BINDTODEVICE is. A Control whose options are only tuning should
// therefore leave c alone when HasSocket is false.
func HasSocket(c syscall.RawConn) bool {
	_, none := c.(*verbs.NoSocket)
	return !none
}

// controlFunc returns the first of the two that is not nil, or nil.
func controlFunc(withContext verbs.Control, without func(string, string, syscall.RawConn) error) verbs.Control {
	if withContext != nil || without == nil {
		return withContext
	}
	return func(_ context.Context, network, address string, c syscall.RawConn) error {
		return without(network, address, c)
	}
}
