package softiwarp

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
	"github.com/rdmaconn/rdmaconn/internal/wire/rdmap"
)

var errNotOpen = errors.New("the queue pair is not connected")

// A terminateError is a connection's end by a Terminate, sent or received.
type terminateError struct {
	cause rdmap.Cause
	// remote means that the peer sent the Terminate.
	remote bool
	// detail says what the peer did wrong.
	detail string
	// culprit is the start of the segment to blame, and segmentLen its size.
	culprit    []byte
	segmentLen int
}

// violation returns the error for something that the peer sent.
func violation(cause rdmap.Cause, format string, args ...any) *terminateError {
	return &terminateError{cause: cause, detail: fmt.Sprintf(format, args...)}
}

// refusal returns the error for an access that the protection domain refused.
// DDP checks the key and bounds of a Write, and RDMAP everything else.
func refusal(err error, op rdmap.Opcode, key uint32, addr uint64, n int) *terminateError {
	what, badKey, badBounds := "Read", rdmap.InvalidSTag, rdmap.OutOfBounds
	if op == rdmap.OpWrite {
		what, badKey, badBounds = "Write", rdmap.TaggedInvalidSTag, rdmap.TaggedOutOfBounds
	}
	cause := rdmap.AccessDenied
	switch {
	case errors.Is(err, softmem.ErrKey):
		cause = badKey
	case errors.Is(err, softmem.ErrBounds):
		cause = badBounds
	}
	return violation(cause, "an RDMA %s of %d bytes at %#x with key %#x", what, n, addr, key)
}

func (e *terminateError) Error() string {
	if e.remote {
		return fmt.Sprintf("%v: the peer terminated the connection: %v", e.Unwrap(), e.cause)
	}
	return fmt.Sprintf("%v: the peer sent %s: %v", e.Unwrap(), e.detail, e.cause)
}

func (e *terminateError) Unwrap() error {
	switch {
	case e.cause.Protection():
		return verbs.ErrAccess
	case e.cause == rdmap.LocalFailure, e.cause == rdmap.GlobalFailure, e.cause == rdmap.ConnectionLost:
		return verbs.ErrDisconnected
	}
	return verbs.ErrProtocol
}

// frame returns the FPDU that tells the peer.
func (e *terminateError) frame(useCRC bool) []byte {
	h := rdmap.OpTerminate.Header()
	h.MSN = 1
	return mpa.AppendFPDU(nil, rdmap.AppendTerminate(h.Append(nil), e.cause, e.culprit, e.segmentLen), useCRC)
}

// socketError translates the failure of an open TCP connection. It keeps only
// the text of err, which may be io.EOF or ETIMEDOUT.
func socketError(err error) error {
	switch {
	case errors.Is(err, io.EOF):
		return fmt.Errorf("%w: it closed the TCP connection", verbs.ErrDisconnected)
	case isReset(err):
		return fmt.Errorf("%w: it reset the TCP connection", verbs.ErrDisconnected)
	}
	return fmt.Errorf("%w: TCP gave up: %s", verbs.ErrPeerLost, bare(err).Error())
}

// bare strips from err the operation and addresses, which callers add.
func bare(err error) error {
	if e, ok := errors.AsType[*os.SyscallError](err); ok {
		return e.Err
	}
	if e, ok := errors.AsType[*net.OpError](err); ok {
		return e.Err
	}
	if e, ok := errors.AsType[*os.PathError](err); ok {
		return e.Err
	}
	return err
}
