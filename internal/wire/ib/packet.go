// Package ib encodes and decodes InfiniBand's transport headers, which RoCE shares
// (packet.go, opcode.go), its routing headers (routing.go), and the invariant CRC, or
// ICRC, which covers the fields that do not change on the way (icrc.go).
//
// A packet here runs from the base transport header (BTH) to the end of the ICRC, as
// in the payload of a RoCEv2 datagram. The package has no locks or goroutines.
package ib

import (
	"encoding/binary"
	"errors"
)

// Sizes in bytes.
const (
	BTHLen  = 12
	ICRCLen = 4
	// MinMTU and MaxMTU bound a path's MTU, which is a power of two.
	MinMTU = 256
	MaxMTU = 4096
	// MaxOverhead is the most that headers and the ICRC add to a full payload.
	MaxOverhead = BTHLen + rethLen + wordLen + ICRCLen

	dethLen = 8
	rethLen = 16
	wordLen = 4
)

// Numbers that the specification fixes.
const (
	// UDPPort is the destination port of every RoCEv2 packet.
	UDPPort = 4791
	// DefaultPKey is full membership of the default partition.
	DefaultPKey = 0xffff
	// ManagementQPN and ManagementQKey address a port's connection manager.
	ManagementQPN  = 1
	ManagementQKey = 0x80010000
	// Mask24 masks a queue pair number or a sequence number, which have 24 bits.
	Mask24 = 1<<24 - 1
)

// The reasons for which a packet does not parse.
var (
	ErrTruncated = errors.New("ib: truncated packet")
	ErrMalformed = errors.New("ib: malformed packet")
)

// A Packet is a decoded packet. Fields of headers that its opcode lacks are
// ignored by Append and zeroed by Parse.
type Packet struct {
	// The base transport header (BTH).
	Opcode     Opcode
	Solicited  bool
	Migrated   bool
	FECN, BECN bool // forward and backward congestion notification
	AckRequest bool
	PKey       uint16 // partition key
	DestQP     uint32
	PSN        uint32 // packet sequence number

	// The datagram extended transport header (DETH).
	QKey, SourceQP uint32

	// The RDMA extended transport header (RETH), which names remote memory.
	Addr        uint64
	Key, Length uint32

	// The ACK extended transport header (AETH). MSN is the message sequence number.
	Syndrome Syndrome
	MSN      uint32

	// Imm is the immediate data, or the key to invalidate.
	Imm uint32

	// Payload excludes the padding.
	Payload []byte
}

const (
	bitSolicited = 0x80 // in byte 1
	bitMigrated  = 0x40
	padShift     = 4
	versionMask  = 0x0f
	bitFECN      = 0x80 // in byte 4
	bitBECN      = 0x40
	bitAck       = 0x80 // in byte 8
)

var be = binary.BigEndian

// Parse decodes b. p.Payload is then a part of b. It does not check the ICRC.
func (p *Packet) Parse(b []byte) error {
	if len(b) < BTHLen+ICRCLen {
		return ErrTruncated
	}
	op := Opcode(b[0])
	t := traits[op]
	if t == 0 || b[1]&versionMask != 0 {
		return ErrMalformed
	}
	pad := int(b[1] >> padShift & 3)
	start := op.HeaderLen()
	end := len(b) - ICRCLen - pad
	if end < start {
		return ErrTruncated
	}
	if len(b)%4 != 0 || end-start > MaxMTU || (end > start && t&HasPayload == 0) {
		return ErrMalformed
	}
	*p = Packet{
		Opcode:     op,
		Solicited:  b[1]&bitSolicited != 0,
		Migrated:   b[1]&bitMigrated != 0,
		PKey:       be.Uint16(b[2:]),
		FECN:       b[4]&bitFECN != 0,
		BECN:       b[4]&bitBECN != 0,
		DestQP:     be.Uint32(b[4:]) & Mask24,
		AckRequest: b[8]&bitAck != 0,
		PSN:        be.Uint32(b[8:]) & Mask24,
		Payload:    b[start:end:end],
	}
	b = b[BTHLen:]
	if t&HasDETH != 0 {
		p.QKey = be.Uint32(b)
		p.SourceQP = be.Uint32(b[4:]) & Mask24
		b = b[dethLen:]
	}
	if t&HasRETH != 0 {
		p.Addr = be.Uint64(b)
		p.Key = be.Uint32(b[8:])
		p.Length = be.Uint32(b[12:])
		b = b[rethLen:]
	}
	if t&HasAETH != 0 {
		p.Syndrome = Syndrome(b[0])
		p.MSN = be.Uint32(b) & Mask24
	}
	if t&(HasImm|HasInvalidate) != 0 {
		p.Imm = be.Uint32(b)
	}
	return nil
}

// Len returns the number of bytes that Append adds.
func (p *Packet) Len() int { return p.Opcode.HeaderLen() + (len(p.Payload)+3)&^3 + ICRCLen }

// Append appends the packet to b, with its padding and an ICRC of zero.
func (p *Packet) Append(b []byte) []byte {
	t := traits[p.Opcode]
	pad := -len(p.Payload) & 3
	b = append(b, byte(p.Opcode), bit(p.Solicited, bitSolicited)|bit(p.Migrated, bitMigrated)|byte(pad<<padShift))
	b = be.AppendUint16(b, p.PKey)
	b = appendTagged(b, bit(p.FECN, bitFECN)|bit(p.BECN, bitBECN), p.DestQP)
	b = appendTagged(b, bit(p.AckRequest, bitAck), p.PSN)
	if t&HasDETH != 0 {
		b = be.AppendUint32(b, p.QKey)
		b = appendTagged(b, 0, p.SourceQP)
	}
	if t&HasRETH != 0 {
		b = be.AppendUint64(b, p.Addr)
		b = be.AppendUint32(b, p.Key)
		b = be.AppendUint32(b, p.Length)
	}
	if t&HasAETH != 0 {
		b = appendTagged(b, byte(p.Syndrome), p.MSN)
	}
	if t&(HasImm|HasInvalidate) != 0 {
		b = be.AppendUint32(b, p.Imm)
	}
	var zeros [3 + ICRCLen]byte
	b = append(b, p.Payload...)
	return append(b, zeros[:pad+ICRCLen]...)
}

// appendTagged appends a byte and a 24-bit number.
func appendTagged(b []byte, tag byte, n uint32) []byte {
	return be.AppendUint32(b, uint32(tag)<<24|n&Mask24)
}

func bit(set bool, mask byte) byte {
	if set {
		return mask
	}
	return 0
}

// FitMTU returns the largest path MTU that is at most n, or 0 if there is none.
func FitMTU(n int) int {
	for mtu := MaxMTU; mtu >= MinMTU; mtu /= 2 {
		if mtu <= n {
			return mtu
		}
	}
	return 0
}
