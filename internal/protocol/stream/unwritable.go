package stream

import (
	"fmt"
	"syscall"

	"github.com/rdmaconn/rdmaconn/internal/verbs/progress"
)

// This file has the rules for refusing a write, which package multipath shares.

var (
	errShutdown   = fmt.Errorf("writing was shut down: %w", syscall.EPIPE)
	errPeerClosed = fmt.Errorf("the peer closed the stream: %w", syscall.EPIPE)
)

// WriteError returns why a stream takes no write now, or nil. failure is its error.
func WriteError(writer *progress.Turn, shutdown, peerClosed bool, failure error) error {
	switch err := writer.Err(); {
	case err != nil:
		return err
	case shutdown:
		return errShutdown
	case peerClosed:
		return errPeerClosed
	}
	return failure
}

// maxPardoned is the longest write that a Pardon lets pass.
const maxPardoned = 1 << 10

// A Pardon lets one short write pass after the peer has closed, as TCP does.
// Protocols say goodbye into the void: TLS would otherwise fail its Close.
type Pardon struct{ spent bool }

// Apply returns the result of a write of size bytes that err kept from starting.
func (p *Pardon) Apply(size int, err error) (int, error) {
	if err != errPeerClosed || p.spent || size > maxPardoned {
		return 0, err
	}
	p.spent = size > 0
	return size, nil
}
