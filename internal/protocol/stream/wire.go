package stream

import "encoding/binary"

// This file has the formats that follow the handshake. docs/wire.md describes them.

// localByteOrder is the byte order that this end declares on every machine, because
// rsockets mishandles a peer of the other order on iWARP.
var localByteOrder = binary.LittleEndian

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

// A word is a 32-bit message. Its top three bits are an opcode, and the rest a value.
type word uint32

const (
	wordLen = 4

	opData    word = 0 << 29 // the value is the number of bytes just written
	opLocal   word = 2 << 29 // ignored
	opCredit  word = 4 << 29 // the low 16 bits are the limit on data messages
	opIOMap   word = 6 << 29 // ignored
	opControl word = 7 << 29 // the value is a control

	opMask = 7 << 29

	// creditAnnounces says that a credit message comes with a new buffer. Only
	// extended peers use it. With rsockets, the table has to be checked each time.
	creditAnnounces word = 1 << 16
)

func (w word) op() word      { return w & opMask }
func (w word) value() uint32 { return uint32(w &^ opMask) }

// A control is the value of a control message.
type control uint32

const (
	controlDisconnect control = 0 // the sender has closed
	controlShutdown   control = 2 // the sender writes no more

	// The rest are only for extended peers.
	controlCommit  control = 16 // the dialer keeps this racing attempt
	controlReclaim control = 17 // the sender wants back every buffer that it has announced
	controlYield   control = 18 // the sender has given those buffers up
)
