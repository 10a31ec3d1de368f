package rdmap

import (
	"encoding/binary"
	"fmt"

	"github.com/rdmaconn/rdmaconn/internal/wire/ddp"
)

// A Cause is the reason in a Terminate: four bits of layer, four of error type
// and eight of error code.
type Cause uint16

// The causes of RFC 5040 (layer 0), RFC 5041 (layer 1), and RFCs 5044 and 6581
// (layer 2).
const (
	LocalFailure     Cause = 0x0000
	InvalidSTag      Cause = 0x0100
	OutOfBounds      Cause = 0x0101
	AccessDenied     Cause = 0x0102
	ForeignSTag      Cause = 0x0103
	OffsetWraps      Cause = 0x0104
	CannotInvalidate Cause = 0x0109
	BadVersion       Cause = 0x0205
	BadOpcode        Cause = 0x0206
	StreamFailure    Cause = 0x0207
	GlobalFailure    Cause = 0x0208
	// InvalidationFailed means the same as CannotInvalidate, but its type is that of
	// an operation error and not of a protection error.
	InvalidationFailed Cause = 0x0209

	TaggedInvalidSTag  Cause = 0x1100
	TaggedOutOfBounds  Cause = 0x1101
	TaggedForeignSTag  Cause = 0x1102
	TaggedOffsetWraps  Cause = 0x1103
	TaggedBadVersion   Cause = 0x1104
	BadQueue           Cause = 0x1201
	NoBuffer           Cause = 0x1202
	BadSequence        Cause = 0x1203
	BadOffset          Cause = 0x1204
	TooLong            Cause = 0x1205
	UntaggedBadVersion Cause = 0x1206

	ConnectionLost  Cause = 0x2001
	BadCRC          Cause = 0x2002
	BadLength       Cause = 0x2003
	BadHandshake    Cause = 0x2004
	InsufficientIRD Cause = 0x2006
	NoMatchingRTR   Cause = 0x2007
)

// Protection reports whether c means that an access to memory was refused.
func (c Cause) Protection() bool {
	rdmapProtection := c>>8 == InvalidSTag>>8 // the same layer and type
	taggedBuffer := c >= TaggedInvalidSTag && c <= TaggedOffsetWraps
	return rdmapProtection || taggedBuffer || c == InvalidationFailed
}

// String describes c, and gives its three numbers.
func (c Cause) String() string {
	return fmt.Sprintf("%s (layer %d, type %d, code %d)", c.text(), uint16(c>>12), uint16(c>>8&0xf), uint8(c))
}

func (c Cause) text() string {
	switch c {
	case LocalFailure, GlobalFailure:
		return "local failure"
	case InvalidSTag, TaggedInvalidSTag:
		return "unknown key"
	case OutOfBounds, TaggedOutOfBounds:
		return "out of bounds"
	case AccessDenied:
		return "the region lacks that right"
	case ForeignSTag, TaggedForeignSTag:
		return "key of another protection domain"
	case OffsetWraps, TaggedOffsetWraps:
		return "address wraps around"
	case CannotInvalidate, InvalidationFailed:
		return "key cannot be invalidated"
	case BadVersion:
		return "unknown RDMAP version"
	case TaggedBadVersion, UntaggedBadVersion:
		return "unknown DDP version"
	case BadOpcode:
		return "unexpected opcode"
	case StreamFailure:
		return "stream failure, such as too many RDMA Reads"
	case BadQueue:
		return "wrong queue number"
	case NoBuffer:
		return "no receive posted that fits the message"
	case BadSequence:
		return "message out of sequence"
	case BadOffset:
		return "segment out of order"
	case TooLong:
		return "message too long for its receive"
	case ConnectionLost:
		return "TCP connection lost"
	case BadCRC:
		return "bad CRC"
	case BadLength:
		return "bad frame length"
	case BadHandshake:
		return "bad MPA handshake"
	case InsufficientIRD:
		return "read depth too great"
	case NoMatchingRTR:
		return "no ready-to-receive message in common"
	}
	return "unknown error"
}

const (
	terminateControlLen = 4

	// These flags say what a Terminate quotes.
	hasSegmentLen  = 0x80
	hasDDPHeader   = 0x40
	hasRDMAPHeader = 0x20
	// siwFlags are the reserved bits in which Linux's siw puts those flags.
	siwFlags = 0x07
)

// AppendTerminate appends a Terminate's body to b. If a segment caused the error,
// segmentStart is its start and segmentLen is its whole size. The body then quotes
// its DDP header, and also its payload if it is a Read Request.
func AppendTerminate(b []byte, cause Cause, segmentStart []byte, segmentLen int) []byte {
	b = binary.BigEndian.AppendUint16(b, uint16(cause))
	var h ddp.Header
	if !h.Parse(segmentStart) {
		return append(b, 0, 0)
	}
	flags := byte(hasSegmentLen | hasDDPHeader)
	quoted := h.Len()
	_, op := ParseControl(h.ULP)
	if op == OpReadRequest && !h.Tagged && len(segmentStart) >= quoted+ReadRequestLen {
		flags |= hasRDMAPHeader
		quoted += ReadRequestLen
	}
	b = append(b, flags, 0)
	b = binary.BigEndian.AppendUint16(b, uint16(segmentLen))
	return append(b, segmentStart[:quoted]...)
}

// ParseTerminate returns the cause in a Terminate's body. It reports false if the
// body is too short.
func ParseTerminate(b []byte) (Cause, bool) {
	if len(b) < terminateControlLen {
		return 0, false
	}
	cause := Cause(binary.BigEndian.Uint16(b))
	// Linux's siw swaps the layer and the type. Its Terminates can be recognised by
	// flags in the reserved bits, or by a cause that exists only when swapped back.
	flags := b[2]
	swapped := cause.swapLayerAndType()
	hasSIWFlags := flags != 0 && flags&^siwFlags == 0
	isSwappedMPACause := swapped >= ConnectionLost && swapped <= BadHandshake
	if hasSIWFlags || isSwappedMPACause {
		return swapped, true
	}
	return cause, true
}

func (c Cause) swapLayerAndType() Cause {
	return (c&0x0f00)<<4 | (c&0xf000)>>4 | (c & 0xff)
}
