package stream

import (
	"encoding/binary"
	"fmt"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

// The handshake. docs/wire.md has the layout.
const (
	rsocketsVersion = 1
	// probeVersion is one that rsockets refuses, so that a probe never reaches
	// a C program's accept.
	probeVersion = 0x80
	// extensionVersion is the newest version of our extensions that we speak.
	extensionVersion = 1

	flagBigEndian = 0x01
	flagExtended  = 0x04

	// The options byte has the racing flag at the bottom and a DSCP at the top.
	optionRacing = 0x01
	dscpShift    = 2

	stockHelloLen = 40
	helloLen      = stockHelloLen + len(Extension{}.Token)
)

// An Extension is the part of the handshake that belongs to the layer above the
// stream. A peer that is not ours sends the zero Extension.
type Extension struct {
	// Kind says what Token means. Zero is none.
	Kind  uint8
	Token [16]byte
}

// A Hello is what one end says of itself in the handshake.
type Hello struct {
	// Probe marks a stream to the listener itself, not to its application.
	Probe bool
	// Racing marks one of several attempts, which counts only once committed.
	Racing    bool
	Extension Extension

	version   uint8 // of our extensions, or zero for stock rsockets
	dscp      uint8 // that the end sends with
	bigEndian bool
	credits   uint16
	table     remoteBuffer // its length counts slots
	first     remoteBuffer
}

// Extended reports whether the end speaks our extensions.
func (h *Hello) Extended() bool { return h.version > 0 }

// ClassFor returns the class with which to answer h: own, or else h's.
func (h *Hello) ClassFor(own qos.Class) qos.Class {
	if own == qos.DefaultClass {
		own, _ = qos.NewClass(int(h.dscp), 0) // six bits are in range
	}
	return own
}

func (h *Hello) marshal() []byte {
	b := make([]byte, helloLen)
	b[0] = rsocketsVersion
	if h.Probe {
		b[0] = probeVersion
	}
	binary.BigEndian.PutUint16(b[2:], h.credits)
	h.table.put(b[8:], binary.BigEndian)
	h.first.put(b[24:], binary.BigEndian)
	if !h.Extended() {
		return b[:stockHelloLen]
	}
	b[1], b[4], b[5], b[6] = flagExtended, h.version, h.dscp<<dscpShift, h.Extension.Kind
	if h.Racing {
		b[5] |= optionRacing
	}
	copy(b[stockHelloLen:], h.Extension.Token[:])
	return b
}

// ParseHello reads the private data of a request or an acceptance.
func ParseHello(b []byte) (Hello, error) {
	if len(b) < stockHelloLen {
		return Hello{}, notStream("its handshake has %d bytes, not %d", len(b), stockHelloLen)
	}
	if b[0] != rsocketsVersion && b[0] != probeVersion {
		return Hello{}, notStream("its handshake has version %d", b[0])
	}
	h := Hello{
		Probe:     b[0] == probeVersion,
		bigEndian: b[1]&flagBigEndian != 0,
		credits:   binary.BigEndian.Uint16(b[2:]),
		table:     parseRemoteBuffer(b[8:], binary.BigEndian),
		first:     parseRemoteBuffer(b[24:], binary.BigEndian),
	}
	if b[1]&flagExtended != 0 && b[4] > 0 && len(b) >= helloLen {
		h.version = min(b[4], extensionVersion)
		h.Racing, h.dscp = b[5]&optionRacing != 0, b[5]>>dscpShift
		h.Extension.Kind = b[6]
		copy(h.Extension.Token[:], b[stockHelloLen:])
	}
	if h.credits == 0 || h.table.len == 0 || h.first.len == 0 || h.Probe && !h.Extended() {
		return Hello{}, notStream("its handshake offers no room for data")
	}
	return h, nil
}

func notStream(format string, args ...any) error {
	return fmt.Errorf("%w: the peer is not an rsockets stream (%s); other protocols need an Endpoint",
		verbs.ErrProtocol, fmt.Sprintf(format, args...))
}

// ourOrder is the byte order that we declare on every machine, since rsockets
// mishandles a peer of the other order on iWARP.
var ourOrder = binary.LittleEndian

func (h *Hello) byteOrder() binary.ByteOrder {
	if h.bigEndian {
		return binary.BigEndian
	}
	return binary.LittleEndian
}

// A remoteBuffer is memory that one end lets the other write.
type remoteBuffer struct {
	addr uint64
	key  uint32
	len  uint32
}

// slotLen is the size of a remoteBuffer in the handshake and in a table.
const slotLen = 16

func parseRemoteBuffer(b []byte, order binary.ByteOrder) remoteBuffer {
	return remoteBuffer{addr: order.Uint64(b), key: order.Uint32(b[8:]), len: order.Uint32(b[12:])}
}

func (r remoteBuffer) put(b []byte, order binary.ByteOrder) {
	order.PutUint64(b, r.addr)
	order.PutUint32(b[8:], r.key)
	order.PutUint32(b[12:], r.len)
}

// A word is a message: three bits of opcode above 29 of value.
type word uint32

const (
	wordLen = 4

	opData    word = 0 << 29 // the value counts bytes
	opLocal   word = 2 << 29
	opCredit  word = 4 << 29 // the low 16 bits are the limit on data messages
	opIOMap   word = 6 << 29
	opControl word = 7 << 29

	opMask = 7 << 29

	// creditAnnounces, between our own ends, says that a credit message comes
	// with a new buffer. rsockets leaves its receiver to look and see.
	creditAnnounces word = 1 << 16
)

func (w word) op() word      { return w & opMask }
func (w word) value() uint32 { return uint32(w &^ opMask) }

// A control is the value of a control message.
type control uint32

const (
	controlDisconnect control = 0
	controlShutdown   control = 2

	// Our extensions.
	controlCommit  control = 16 // this racing attempt won
	controlReclaim control = 17 // give back every buffer announced so far
	controlYield   control = 18 // here they are
)

// controlOrder is the order in which pending control messages are sent.
var controlOrder = [...]control{controlCommit, controlYield, controlReclaim, controlShutdown, controlDisconnect}

// A controlSet holds the control messages that wait to be sent.
type controlSet uint32

func (s *controlSet) add(c control) { *s |= 1 << c }

func (s *controlSet) take(c control) bool {
	had := *s&(1<<c) != 0
	*s &^= 1 << c
	return had
}
