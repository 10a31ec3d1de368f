// Package rdmap encodes and decodes the messages of the Remote Direct Memory
// Access Protocol (RFC 5040), the top layer of iWARP.
//
// rdmap.go has the opcodes and the Read Request. terminate.go has the Terminate,
// which reports a fatal error. The package has no state and does no I/O.
package rdmap

import (
	"encoding/binary"

	"github.com/rdmaconn/rdmaconn/internal/wire/ddp"
)

// Version is the only version of RDMAP.
const Version = 1

// An Opcode is a kind of message.
type Opcode uint8

// The opcodes.
const (
	OpWrite Opcode = iota
	OpReadRequest
	OpReadResponse
	OpSend
	OpSendInvalidate
	OpSendSolicited
	OpSendSolicitedInvalidate
	OpTerminate
)

// The DDP queues of the untagged messages. Each numbers its messages from 1.
const (
	SendQueue = iota
	ReadQueue
	TerminateQueue
)

// Tagged reports whether op's messages go into tagged buffers.
func (op Opcode) Tagged() bool { return op == OpWrite || op == OpReadResponse }

// Invalidates reports whether op is a Send that revokes an STag.
func (op Opcode) Invalidates() bool { return op == OpSendInvalidate || op == OpSendSolicitedInvalidate }

// Queue returns the queue of an untagged opcode.
func (op Opcode) Queue() uint32 {
	switch op {
	case OpReadRequest:
		return ReadQueue
	case OpTerminate:
		return TerminateQueue
	}
	return SendQueue
}

// Header returns the DDP header for a message of one segment. The caller sets the
// STag, the offset and the sequence number.
func (op Opcode) Header() ddp.Header {
	return ddp.Header{
		Tagged:  op.Tagged(),
		Last:    true,
		Version: ddp.Version,
		ULP:     Version<<6 | uint8(op),
		Queue:   op.Queue(),
	}
}

// ParseControl decodes RDMAP's control byte, which is the ULP of a ddp.Header.
func ParseControl(b uint8) (version uint8, op Opcode) { return b >> 6, Opcode(b & 0x0f) }

// ReadRequestLen is the size of a Read Request's body.
const ReadRequestLen = 28

// A ReadRequest asks the peer to write Len bytes from the source, which is in its
// memory, to the sink, which is in the requester's.
type ReadRequest struct {
	SinkOffset, SourceOffset uint64
	SinkSTag, SourceSTag     uint32
	Len                      uint32
}

// Append appends r's encoding to b.
func (r ReadRequest) Append(b []byte) []byte {
	b = binary.BigEndian.AppendUint32(b, r.SinkSTag)
	b = binary.BigEndian.AppendUint64(b, r.SinkOffset)
	b = binary.BigEndian.AppendUint32(b, r.Len)
	b = binary.BigEndian.AppendUint32(b, r.SourceSTag)
	return binary.BigEndian.AppendUint64(b, r.SourceOffset)
}

// ParseReadRequest decodes a Read Request's body, which must fill b.
func ParseReadRequest(b []byte) (ReadRequest, bool) {
	if len(b) != ReadRequestLen {
		return ReadRequest{}, false
	}
	return ReadRequest{
		SinkSTag:     binary.BigEndian.Uint32(b),
		SinkOffset:   binary.BigEndian.Uint64(b[4:]),
		Len:          binary.BigEndian.Uint32(b[12:]),
		SourceSTag:   binary.BigEndian.Uint32(b[16:]),
		SourceOffset: binary.BigEndian.Uint64(b[20:]),
	}, true
}
