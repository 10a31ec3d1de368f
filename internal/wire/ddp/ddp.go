// Package ddp encodes and decodes the headers of Direct Data Placement (RFC 5041),
// the layer of iWARP that cuts messages into segments.
//
// A tagged segment names its destination by a key (the STag) and an offset. An
// untagged segment belongs to a numbered message, which fills the next buffer that
// the receiver has posted. The package has no state and does no I/O.
package ddp

import "encoding/binary"

const (
	// Version is the only version of DDP.
	Version = 1
	// TaggedLen is the size of a tagged header.
	TaggedLen = 14
	// UntaggedLen is the size of an untagged header.
	UntaggedLen = 18

	flagTagged  = 0x80
	flagLast    = 0x40
	versionMask = 0x03
)

// A Header begins a DDP segment.
type Header struct {
	// Offset is where the payload goes: an address in a tagged buffer, or an
	// offset in an untagged message.
	Offset uint64
	// STag names a tagged buffer. In an untagged header these bits belong to
	// the upper layer, which keeps the STag to invalidate there.
	STag uint32
	// Queue and MSN, the message sequence number, identify an untagged message.
	Queue, MSN uint32
	// Tagged selects the header's form. Last marks the end of a message.
	Tagged, Last bool
	Version      uint8
	// ULP is the control byte of the upper layer protocol, which is RDMAP.
	ULP uint8
}

// Len returns the size of h's encoding.
func (h *Header) Len() int {
	if h.Tagged {
		return TaggedLen
	}
	return UntaggedLen
}

// Append appends h's encoding to b.
func (h *Header) Append(b []byte) []byte {
	control := h.Version & versionMask
	if h.Last {
		control |= flagLast
	}
	if h.Tagged {
		b = append(b, control|flagTagged, h.ULP)
		b = binary.BigEndian.AppendUint32(b, h.STag)
		return binary.BigEndian.AppendUint64(b, h.Offset)
	}
	b = append(b, control, h.ULP)
	b = binary.BigEndian.AppendUint32(b, h.STag)
	b = binary.BigEndian.AppendUint32(b, h.Queue)
	b = binary.BigEndian.AppendUint32(b, h.MSN)
	return binary.BigEndian.AppendUint32(b, uint32(h.Offset))
}

// Parse decodes the header with which b begins, and reports whether b holds all
// of it.
func (h *Header) Parse(b []byte) bool {
	if len(b) < TaggedLen {
		return false
	}
	*h = Header{
		Tagged:  b[0]&flagTagged != 0,
		Last:    b[0]&flagLast != 0,
		Version: b[0] & versionMask,
		ULP:     b[1],
		STag:    binary.BigEndian.Uint32(b[2:]),
	}
	if h.Tagged {
		h.Offset = binary.BigEndian.Uint64(b[6:])
		return true
	}
	if len(b) < UntaggedLen {
		return false
	}
	h.Queue = binary.BigEndian.Uint32(b[6:])
	h.MSN = binary.BigEndian.Uint32(b[10:])
	h.Offset = uint64(binary.BigEndian.Uint32(b[14:]))
	return true
}
