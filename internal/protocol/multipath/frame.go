package multipath

import (
	"encoding/binary"
	"fmt"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const headerLen = 32

// A header begins each frame. Every header repeats its sender's state, so it does
// not matter which are lost with a subflow, or overtaken on another. The fields and
// flags are named as in docs/multipath.md.
type header struct {
	flags flags
	// doubts has a bit for each path that the sender has just suspected or lost.
	doubts uint8
	// The header is followed by length bytes of data, which belong at offset.
	length uint32
	offset uint64
	// received acknowledges all of the connection's data before that offset. The
	// sender takes window bytes beyond it.
	received uint64
	window   uint32
	// seen acknowledges this subflow's bytes. It is the low bits of their count.
	seen uint32
}

type flags uint8

const (
	flagAnswer flags = 1 << iota // the receiver must send an ack on this subflow
	flagUrgent                   // it must not delay that ack
	flagEnd                      // the sender's data ends at offset
	flagClosed                   // the sender reads no more
	flagDone                     // the sender has seen flagClosed, and needs no more data
	flagReset                    // the sender has left the connection
)

// newlySeen returns how many bytes h acknowledges beyond the position acked.
func (h *header) newlySeen(acked int64) int64 { return int64(h.seen - uint32(acked)) }

func (h *header) append(b []byte) []byte {
	b = append(b, byte(h.flags), h.doubts, 0, 0)
	b = binary.BigEndian.AppendUint32(b, h.length)
	b = binary.BigEndian.AppendUint64(b, h.offset)
	b = binary.BigEndian.AppendUint64(b, h.received)
	b = binary.BigEndian.AppendUint32(b, h.window)
	return binary.BigEndian.AppendUint32(b, h.seen)
}

func parseHeader(b *[headerLen]byte) header {
	return header{
		flags:    flags(b[0]),
		doubts:   b[1],
		length:   binary.BigEndian.Uint32(b[4:]),
		offset:   binary.BigEndian.Uint64(b[8:]),
		received: binary.BigEndian.Uint64(b[16:]),
		window:   binary.BigEndian.Uint32(b[24:]),
		seen:     binary.BigEndian.Uint32(b[28:]),
	}
}

// protocolError returns an error whose text goes on from "the peer".
func protocolError(format string, args ...any) error {
	return fmt.Errorf("%w: the peer %s", verbs.ErrProtocol, fmt.Sprintf(format, args...))
}
