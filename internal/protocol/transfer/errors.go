package transfer

import (
	"errors"
	"fmt"
	"os"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// The public package describes these errors.
var (
	ErrRevoked   = errors.New("the lease has been revoked")
	ErrUnsettled = errors.New("the outcome at the owner is unknown until it revokes the lease")
	ErrLimit     = errors.New("over a limit")
)

// ErrOwnerGone is for a ticket whose addresses lead to another node.
var ErrOwnerGone = fmt.Errorf("%w: the node that made the ticket has gone, and another has its address", ErrRevoked)

var (
	errOwnerClosed = fmt.Errorf("%w: its owner has closed", ErrRevoked)
	errOwnerIsFull = fmt.Errorf("%w: the owner has %d peers already", ErrLimit, maxPeers)
	errReadOnly    = fmt.Errorf("%w: the pool's memory cannot be written", os.ErrInvalid)
	errNotMapped   = fmt.Errorf("the pool is a dmabuf that only an adapter can reach: %w", errors.ErrUnsupported)
)

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", os.ErrInvalid, fmt.Sprintf(format, args...))
}

func violation(format string, args ...any) error {
	return fmt.Errorf("%w: the peer sent %s", verbs.ErrProtocol, fmt.Sprintf(format, args...))
}

func overLimit(what string, limit int) error {
	return fmt.Errorf("%w: more than %d %s", ErrLimit, limit, what)
}

// fits reports whether n bytes at offset lie within size bytes, with no overflow.
func fits(offset, n, size int) bool {
	return offset >= 0 && n >= 0 && offset <= size && n <= size-offset
}
