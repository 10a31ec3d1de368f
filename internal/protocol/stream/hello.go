package stream

import (
	"encoding/binary"
	"fmt"
	"math"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

// The handshake. docs/wire.md has the layout.
const (
	rsocketsVersion = 1
	// probeVersion is a version that rsockets refuses, so that a C program never gets a
	// probe as a connection. Before rdma-core 25 its raccept fails with ENOTSUP instead.
	probeVersion = 0x80
	// extensionVersion is the newest version of the extensions that this package speaks.
	extensionVersion = 1

	flagBigEndian = 0x01
	flagExtended  = 0x04

	// The options byte has two flags, and a DSCP in its top six bits.
	optionRacing = 0x01
	optionClaim  = 0x02
	dscpShift    = 2

	plainHelloLen    = 40
	extendedHelloLen = plainHelloLen + len(Extension{}.Token)
)

// An Extension is the part of the handshake that belongs to the layer above the
// stream. A plain rsockets peer's is the zero Extension.
type Extension struct {
	// Kind says what Token means. Zero means that there is no token.
	Kind  uint8
	Token [16]byte
	// Claim means, from a dialer, that Token takes up an offer of package upgrade. From a
	// listener it means that the offer was its own.
	Claim bool
	// Data follows the token. Its length is at most what ExtensionRoom returns.
	Data string
}

// ExtensionRoom returns the most Data that an Extension can have, in a handshake that
// carries maxPrivateData bytes. rdma_cm counts those in one byte.
func ExtensionRoom(maxPrivateData int) int {
	return min(maxPrivateData, math.MaxUint8) - extendedHelloLen
}

// A Hello is what one end says about itself in the handshake.
type Hello struct {
	// Probe marks a stream to the listener itself, not to its application.
	Probe bool
	// Racing marks one of several attempts, which counts only once it is committed.
	Racing    bool
	Extension Extension

	version     uint8 // of the extensions, or zero for plain rsockets
	dscp        uint8 // the traffic class that the end sends with
	bigEndian   bool
	credits     uint16
	table       remoteBuffer // where to announce buffers to the end; its length counts slots
	firstBuffer remoteBuffer // where to write the first data
}

// Extended reports whether the end speaks rdmaconn's extensions.
func (h *Hello) Extended() bool { return h.version > 0 }

// ClassFor returns the traffic class with which to answer h. That is own, unless
// own is the default, in which case it is the class that the peer sends with.
func (h *Hello) ClassFor(own qos.Class) qos.Class {
	if own == qos.DefaultClass {
		own, _ = qos.NewClass(int(h.dscp), 0) // six bits are always in range
	}
	return own
}

func (h *Hello) byteOrder() binary.ByteOrder {
	if h.bigEndian {
		return binary.BigEndian
	}
	return binary.LittleEndian
}

func (h *Hello) marshal() []byte {
	b := make([]byte, extendedHelloLen)
	b[0] = rsocketsVersion
	if h.Probe {
		b[0] = probeVersion
	}
	binary.BigEndian.PutUint16(b[2:], h.credits)
	h.table.put(b[8:], binary.BigEndian)
	h.firstBuffer.put(b[24:], binary.BigEndian)
	if !h.Extended() {
		return b[:plainHelloLen]
	}
	b[1] = flagExtended
	b[4] = h.version
	b[5] = h.dscp << dscpShift
	if h.Racing {
		b[5] |= optionRacing
	}
	if h.Extension.Claim {
		b[5] |= optionClaim
	}
	b[6] = h.Extension.Kind
	b[7] = byte(len(h.Extension.Data))
	copy(b[plainHelloLen:], h.Extension.Token[:])
	return append(b, h.Extension.Data...)
}

// ParseHello reads the private data of a connection request, or of its acceptance.
func ParseHello(b []byte) (Hello, error) {
	if len(b) < plainHelloLen {
		return Hello{}, notStreamError("its handshake has %d bytes, not %d", len(b), plainHelloLen)
	}
	if b[0] != rsocketsVersion && b[0] != probeVersion {
		return Hello{}, notStreamError("its handshake has version %d", b[0])
	}
	h := Hello{
		Probe:       b[0] == probeVersion,
		bigEndian:   b[1]&flagBigEndian != 0,
		credits:     binary.BigEndian.Uint16(b[2:]),
		table:       parseRemoteBuffer(b[8:], binary.BigEndian),
		firstBuffer: parseRemoteBuffer(b[24:], binary.BigEndian),
	}
	if b[1]&flagExtended != 0 && b[4] > 0 && len(b) >= extendedHelloLen {
		h.version = min(b[4], extensionVersion)
		h.Racing = b[5]&optionRacing != 0
		h.dscp = b[5] >> dscpShift
		h.Extension.Kind = b[6]
		h.Extension.Claim = b[5]&optionClaim != 0
		copy(h.Extension.Token[:], b[plainHelloLen:])
		data := b[extendedHelloLen:]
		if len(data) < int(b[7]) {
			return Hello{}, notStreamError("its handshake is cut short")
		}
		h.Extension.Data = string(data[:b[7]])
	}
	if h.credits == 0 || h.table.len == 0 || h.firstBuffer.len == 0 || (h.Probe && !h.Extended()) {
		return Hello{}, notStreamError("its handshake offers no room for data")
	}
	return h, nil
}

func notStreamError(format string, args ...any) error {
	return fmt.Errorf("%w: the peer is not an rsockets stream (%s); other protocols need an Endpoint",
		verbs.ErrProtocol, fmt.Sprintf(format, args...))
}
