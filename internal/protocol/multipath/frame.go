package multipath

import (
	"encoding/binary"
	"fmt"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const headerLen = 32

// A header begins each frame. Every one repeats the sender's state, so that it
// does not matter which are lost with a path, or overtaken on another.
type header struct {
	flags flags
	// doubts has a bit for each path that the sender has just stopped trusting.
	doubts uint8
	// length bytes follow, which belong at offset in the stream.
	length uint32
	offset uint64
	// The sender has all of the stream before received, and takes window more.
	received uint64
	window   uint32
	// seen is the low bits of the count of bytes that have come on this path.
	seen uint32
}

type flags uint8

const (
	flagAnswer flags = 1 << iota // send a frame on this path soon
	flagUrgent                   // and do not put it off
	flagEnd                      // the stream ends at offset
	flagClosed                   // the sender reads no more
	flagDone                     // the sender has seen flagClosed, and needs no more data
	flagReset                    // the sender has left the connection
)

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
		flags: flags(b[0]), doubts: b[1],
		length:   binary.BigEndian.Uint32(b[4:]),
		offset:   binary.BigEndian.Uint64(b[8:]),
		received: binary.BigEndian.Uint64(b[16:]),
		window:   binary.BigEndian.Uint32(b[24:]),
		seen:     binary.BigEndian.Uint32(b[28:]),
	}
}

func violation(format string, args ...any) error {
	return fmt.Errorf("%w: the peer %s", verbs.ErrProtocol, fmt.Sprintf(format, args...))
}
