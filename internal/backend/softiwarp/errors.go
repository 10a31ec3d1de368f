package softiwarp

import (
	"errors"
	"fmt"

	"github.com/rdmaconn/rdmaconn/internal/backend/softmem"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
	"github.com/rdmaconn/rdmaconn/internal/wire/rdmap"
)

var errNotOpen = errors.New("the queue pair is not connected")

// A terminateError says that a Terminate ended the connection. Either end may have
// sent it. Variables of this type are called "fault".
type terminateError struct {
	cause rdmap.Cause
	// remote means that the peer sent the Terminate.
	remote bool
	// detail says what the peer did wrong.
	detail string
	// segmentStart and segmentLen describe the segment that caused the error.
	segmentStart []byte
	segmentLen   int
}

// violation returns the error for input that breaks the protocol. The text
// completes the sentence "the peer sent ...".
func violation(cause rdmap.Cause, format string, args ...any) *terminateError {
	return &terminateError{cause: cause, detail: fmt.Sprintf(format, args...)}
}

// badHandshake returns the error for a Reply that cannot be accepted.
func badHandshake(format string, args ...any) *terminateError {
	return violation(rdmap.BadHandshake, format, args...)
}

// accessError returns the error for an access that the protection domain refused.
// The RFCs give the key and bounds of a Write to DDP to check, and everything else
// to RDMAP, so the causes differ.
func accessError(err error, op rdmap.Opcode, key uint32, addr uint64, n int) *terminateError {
	what := "Read"
	badKey, badBounds := rdmap.InvalidSTag, rdmap.OutOfBounds
	if op == rdmap.OpWrite {
		what = "Write"
		badKey, badBounds = rdmap.TaggedInvalidSTag, rdmap.TaggedOutOfBounds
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

// fpdu returns the FPDU of the Terminate that reports e to the peer.
func (e *terminateError) fpdu(useCRC bool) []byte {
	h := rdmap.OpTerminate.Header()
	h.MSN = 1
	segment := rdmap.AppendTerminate(h.Append(nil), e.cause, e.segmentStart, e.segmentLen)
	return mpa.AppendFPDU(nil, segment, useCRC)
}
