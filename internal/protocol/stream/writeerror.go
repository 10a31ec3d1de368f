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

// WriteError returns why a stream accepts no write now, or nil if it does. failure
// is the error that ended the stream, if any.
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

// maxPostCloseWrite is the longest write that a PostCloseWrite discards.
const maxPostCloseWrite = 1 << 10

// A PostCloseWrite discards one write of up to 1 KiB after the peer has closed,
// and reports it as successful, as TCP does. Without this, TLS would fail its
// Close when it sends close_notify.
type PostCloseWrite struct{ used bool }

// Result returns the result of a write of size bytes that err kept from starting.
func (p *PostCloseWrite) Result(size int, err error) (int, error) {
	if err != errPeerClosed || p.used || size > maxPostCloseWrite {
		return 0, err
	}
	p.used = size > 0
	return size, nil
}
