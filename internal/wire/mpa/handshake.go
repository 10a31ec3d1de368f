package mpa

import (
	"encoding/binary"
	"errors"
	"fmt"
)

const (
	// HeaderLen is the size of the fixed part of a Request or Reply.
	HeaderLen = 20
	// KeyLen is the size of the text with which a Request or Reply begins.
	KeyLen = len(requestKey)
	// MaxPrivateData is the most that may follow the fixed part. That includes the
	// IRD and ORD words of an enhanced handshake.
	MaxPrivateData = 512
	// Unnegotiated is the IRD or ORD that leaves the applications to agree on a depth.
	Unnegotiated = 1<<14 - 1

	requestKey  = "MPA ID Req Frame"
	replyKey    = "MPA ID Rep Frame"
	enhancedLen = 4

	flagMarkers  = 0x80
	flagCRC      = 0x40
	flagReject   = 0x20
	flagEnhanced = 0x10

	// The IRD and ORD words each have two flags above a depth of 14 bits.
	depthMask     = 1<<14 - 1
	irdPeerToPeer = 0x8000
	irdSendRTR    = 0x4000
	ordWriteRTR   = 0x8000
	ordReadRTR    = 0x4000
)

// ErrMalformed is wrapped by every error of this package.
var ErrMalformed = errors.New("malformed MPA frame")

// RTR is a set of kinds of ready-to-receive message. That is the empty message by
// which the initiator of a peer-to-peer connection tells the responder that it
// may send.
type RTR uint8

// The ready-to-receive messages.
const (
	WriteRTR RTR = 1 << iota
	ReadRTR
	SendRTR
	AnyRTR = WriteRTR | ReadRTR | SendRTR
)

// A Handshake is an MPA Request or Reply.
type Handshake struct {
	Reply bool
	// Markers and CRC ask for those features. Reject refuses the connection.
	Markers, CRC, Reject bool
	Revision             uint8
	// Enhanced means that the fields from PeerToPeer to ORD are on the wire.
	Enhanced bool
	// PeerToPeer means that a ready-to-receive message follows the handshake.
	PeerToPeer bool
	// RTR is the kinds of that message that the sender offers or has chosen.
	RTR RTR
	// IRD and ORD are the sender's inbound and outbound RDMA Read depths.
	IRD, ORD    uint16
	PrivateData []byte
}

// bit returns mask if set is true, and otherwise zero.
func bit[T uint8 | uint16 | RTR](set bool, mask T) T {
	if set {
		return mask
	}
	return 0
}

// Append appends h's encoding to b.
func (h Handshake) Append(b []byte) []byte {
	key := requestKey
	if h.Reply {
		key = replyKey
	}
	flags := bit[uint8](h.Markers, flagMarkers) | bit[uint8](h.CRC, flagCRC) |
		bit[uint8](h.Reject, flagReject) | bit[uint8](h.Enhanced, flagEnhanced)
	dataLen := len(h.PrivateData)
	if h.Enhanced {
		dataLen += enhancedLen
	}
	b = append(b, key...)
	b = append(b, flags, h.Revision)
	b = binary.BigEndian.AppendUint16(b, uint16(dataLen))
	if h.Enhanced {
		irdFlags := bit[uint16](h.PeerToPeer, irdPeerToPeer) | bit[uint16](h.RTR&SendRTR != 0, irdSendRTR)
		ordFlags := bit[uint16](h.RTR&WriteRTR != 0, ordWriteRTR) | bit[uint16](h.RTR&ReadRTR != 0, ordReadRTR)
		b = binary.BigEndian.AppendUint16(b, irdFlags|(h.IRD&depthMask))
		b = binary.BigEndian.AppendUint16(b, ordFlags|(h.ORD&depthMask))
	}
	return append(b, h.PrivateData...)
}

// MayBeRequest reports whether b agrees with a Request's key, as far as both go.
func MayBeRequest(b []byte) bool {
	n := min(len(b), KeyLen)
	return string(b[:n]) == requestKey[:n]
}

// HandshakeLen returns the size of the Request or Reply that begins with b, or
// HeaderLen if b is too short to tell. It fails as soon as a byte differs from
// the expected key, so that another protocol is recognised without waiting.
func HandshakeLen(b []byte, reply bool) (int, error) {
	key := requestKey
	if reply {
		key = replyKey
	}
	if n := min(len(b), len(key)); string(b[:n]) != key[:n] {
		return 0, fmt.Errorf("%w: got %q in place of %q", ErrMalformed, b[:n], key)
	}
	if len(b) < HeaderLen {
		return HeaderLen, nil
	}
	n := int(binary.BigEndian.Uint16(b[18:]))
	if n > MaxPrivateData {
		return 0, fmt.Errorf("%w: %d bytes of private data, over the limit of %d", ErrMalformed, n, MaxPrivateData)
	}
	return HeaderLen + n, nil
}

// ParseHandshake decodes the Request or Reply that fills b. The private data
// points into b.
func ParseHandshake(b []byte, reply bool) (Handshake, error) {
	n, err := HandshakeLen(b, reply)
	if err != nil {
		return Handshake{}, err
	}
	if len(b) != n {
		return Handshake{}, fmt.Errorf("%w: a handshake of %d bytes in %d", ErrMalformed, n, len(b))
	}
	flags, revision := b[16], b[17]
	h := Handshake{
		Reply:    reply,
		Markers:  flags&flagMarkers != 0,
		CRC:      flags&flagCRC != 0,
		Reject:   flags&flagReject != 0,
		Revision: revision,
		// The bit is reserved in revision 1.
		Enhanced:    flags&flagEnhanced != 0 && revision >= 2,
		PrivateData: b[HeaderLen:],
	}
	if !h.Enhanced {
		return h, nil
	}
	if len(h.PrivateData) < enhancedLen {
		if h.Reject {
			// Linux's siw copies the Request's flag into a rejection that has no data.
			h.Enhanced = false
			return h, nil
		}
		return Handshake{}, fmt.Errorf("%w: an enhanced handshake without read depths", ErrMalformed)
	}
	ird := binary.BigEndian.Uint16(h.PrivateData)
	ord := binary.BigEndian.Uint16(h.PrivateData[2:])
	h.IRD = ird & depthMask
	h.ORD = ord & depthMask
	h.PeerToPeer = ird&irdPeerToPeer != 0
	h.RTR = bit(ird&irdSendRTR != 0, SendRTR) | bit(ord&ordWriteRTR != 0, WriteRTR) | bit(ord&ordReadRTR != 0, ReadRTR)
	h.PrivateData = h.PrivateData[enhancedLen:]
	return h, nil
}
