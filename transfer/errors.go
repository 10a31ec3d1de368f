package transfer

import (
	"net"

	"github.com/rdmaconn/rdmaconn/internal/protocol/transfer"
)

// The kinds of failure, for [errors.Is].
var (
	// ErrRevoked means that the lease has ended: its owner has revoked it, has closed, or has been
	// replaced by another node.
	ErrRevoked = transfer.ErrRevoked
	// ErrUnsettled comes together with the cause of a failure, if the owner could not be told to
	// stop the transfer. Bytes of a Write may still land, or the owner may have a notice of it.
	// Nothing should be written to those ranges until the owner has revoked the lease.
	ErrUnsettled = transfer.ErrUnsettled
	// ErrLimit means that a count or a size is over its limit, which the message gives.
	ErrLimit = transfer.ErrLimit
)

func (n *Node) opError(op string, err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: op, Net: n.network, Addr: n.addr, Err: err}
}
