// Package notice encodes what two software iWARP ends tell each other, outside the
// messages of their queue pairs. docs/wire.md specifies it.
//
// A notice is the tagged offset of an empty RDMA Write. RFC 5041 has the receiver of
// such a Write ignore its offset, so a peer that knows nothing of notices loses nothing.
package notice

import (
	"hash/crc32"
	"net/netip"
	"time"
)

const (
	// magic fills the top 16 bits of the offset. No processor maps memory there.
	magic     = 0xf27d
	valueBits = 40
	// MaxValue is the largest value of a notice.
	MaxValue = 1<<valueBits - 1
	// Version is the latest version. Two ends use the lower of theirs.
	Version = 1
)

// A Kind says what the value of a notice means. A receiver ignores unknown kinds.
type Kind uint8

// The kinds of version 1.
const (
	// KindHello ends the notices with which each end begins. Its value is a [Hello].
	KindHello Kind = iota + 1
	// KindProcess is a random number that the sender uses on all its connections.
	KindProcess
	// KindSource and KindTarget are the [Address] of the initiator and of the responder,
	// as the initiator sees them.
	KindSource
	KindTarget
	// KindClock is the clock of the initiator's TCP timestamps, just after it connected.
	KindClock
	// KindHeartbeat is how many bytes the sender has received since the MPA handshake.
	KindHeartbeat
)

// A Notice is a kind and a value.
type Notice struct {
	Kind  Kind
	Value uint64
}

// Offset returns the tagged offset that carries n. It keeps the low 40 bits of the value.
func (n Notice) Offset() uint64 {
	return magic<<(8+valueBits) | uint64(n.Kind)<<valueBits | n.Value&MaxValue
}

// Parse decodes the offset of an empty Write, and reports whether it is a notice.
func Parse(offset uint64) (Notice, bool) {
	if offset>>(8+valueBits) != magic {
		return Notice{}, false
	}
	return Notice{Kind: Kind(offset >> valueBits), Value: offset & MaxValue}, true
}

// Flags are the flags of a Hello. A receiver ignores unknown ones.
type Flags uint8

// The flags of version 1.
const (
	// Proxied is the responder's finding that the two ends do not share one TCP connection.
	Proxied Flags = 0x01
	// LongFrames says that the sender takes FPDUs of any length, wherever TCP cuts them.
	LongFrames Flags = 0x02
)

// The range of a heartbeat interval that is not zero.
const (
	MinHeartbeat = 10 * time.Millisecond
	MaxHeartbeat = (1<<24 - 1) * time.Millisecond
)

// A Hello says what its sender supports and wants.
type Hello struct {
	Version uint8
	Flags   Flags
	// Heartbeat is how often the sender wants a heartbeat if the connection is proxied,
	// or zero for never. It is brought into range, and rounded down to a millisecond.
	Heartbeat time.Duration
}

// Notice returns the notice that carries h.
func (h Hello) Notice() Notice {
	millis := uint64(clampHeartbeat(h.Heartbeat).Milliseconds())
	return Notice{Kind: KindHello, Value: uint64(h.Version)<<32 | uint64(h.Flags)<<24 | millis}
}

// ParseHello decodes the value of a notice of KindHello.
func ParseHello(value uint64) Hello {
	return Hello{
		Version:   uint8(value >> 32),
		Flags:     Flags(value >> 24),
		Heartbeat: clampHeartbeat(time.Duration(value&(1<<24-1)) * time.Millisecond),
	}
}

func clampHeartbeat(d time.Duration) time.Duration {
	if d <= 0 {
		return 0
	}
	return min(max(d, MinHeartbeat), MaxHeartbeat)
}

// An Address is a digest of an IP address, followed by a port. It fits in a value.
type Address uint64

// AddressOf returns the Address of ap. It is the same for both forms of an IPv4 address,
// and in any zone.
func AddressOf(ap netip.AddrPort) Address {
	ip := ap.Addr().As16()
	return Address(crc32.ChecksumIEEE(ip[:])&(1<<24-1))<<16 | Address(ap.Port())
}

// SameHost reports whether a and b differ at most in their ports.
func (a Address) SameHost(b Address) bool { return a>>16 == b>>16 }
