package ib

import "net/netip"

// Sizes in bytes of what surrounds a packet on an InfiniBand link.
const (
	LRHLen  = 8
	GRHLen  = 40
	VCRCLen = 2
)

const (
	nextBTH    = 2 // in an LRH
	nextGRH    = 3
	lengthMask = 1<<11 - 1
	grhVersion = 6
	grhNextBTH = 0x1b
)

// MaxFlowLabel is the largest flow label, which has 20 bits.
const MaxFlowLabel = 1<<20 - 1

// An LRH is the local route header, by which a subnet's switches forward.
type LRH struct {
	VirtualLane, ServiceLevel uint8
	DestLID, SourceLID        uint16
	// Global means that a GRH follows.
	Global bool
	// Length counts the bytes from the LRH to the end of the ICRC.
	Length int
}

// Append appends the header to b.
func (h LRH) Append(b []byte) []byte {
	next := byte(nextBTH)
	if h.Global {
		next = nextGRH
	}
	b = append(b, h.VirtualLane<<4, h.ServiceLevel<<4|next)
	b = be.AppendUint16(b, h.DestLID)
	b = be.AppendUint16(b, uint16(h.Length/4)&lengthMask)
	return be.AppendUint16(b, h.SourceLID)
}

// ParseLRH decodes the header at the start of b.
func ParseLRH(b []byte) (LRH, error) {
	if len(b) < LRHLen {
		return LRH{}, ErrTruncated
	}
	if b[0]&versionMask != 0 || b[1]&3 < nextBTH {
		return LRH{}, ErrMalformed
	}
	return LRH{
		VirtualLane:  b[0] >> 4,
		ServiceLevel: b[1] >> 4,
		Global:       b[1]&3 == nextGRH,
		DestLID:      be.Uint16(b[2:]),
		Length:       int(be.Uint16(b[4:])&lengthMask) * 4,
		SourceLID:    be.Uint16(b[6:]),
	}, nil
}

// A GRH is the global route header, which has the form of an IPv6 header.
type GRH struct {
	TrafficClass, HopLimit uint8
	FlowLabel              uint32
	// Length counts the bytes from the BTH to the end of the ICRC.
	Length       int
	Source, Dest netip.Addr
}

// Append appends the header to b.
func (h GRH) Append(b []byte) []byte {
	b = be.AppendUint32(b, grhVersion<<28|uint32(h.TrafficClass)<<20|h.FlowLabel&MaxFlowLabel)
	b = be.AppendUint16(b, uint16(h.Length))
	b = append(b, grhNextBTH, h.HopLimit)
	source, dest := h.Source.As16(), h.Dest.As16()
	b = append(b, source[:]...)
	return append(b, dest[:]...)
}

// ParseGRH decodes the header at the start of b.
func ParseGRH(b []byte) (GRH, error) {
	if len(b) < GRHLen {
		return GRH{}, ErrTruncated
	}
	word := be.Uint32(b)
	if word>>28 != grhVersion || b[6] != grhNextBTH {
		return GRH{}, ErrMalformed
	}
	return GRH{
		TrafficClass: uint8(word >> 20),
		FlowLabel:    word & MaxFlowLabel,
		Length:       int(be.Uint16(b[4:])),
		HopLimit:     b[7],
		Source:       netip.AddrFrom16([16]byte(b[8:])),
		Dest:         netip.AddrFrom16([16]byte(b[24:])),
	}, nil
}

// SourcePort returns the UDP source port for a flow label, as Linux derives it. RoCEv2
// puts the label there because switches hash the port to choose a route.
func SourcePort(flowLabel uint32) uint16 {
	low := flowLabel & 0x3fff
	high := (flowLabel & MaxFlowLabel) >> 14
	return 0xc000 | uint16(low^high)
}
