package samad

import (
	"net/netip"
	"slices"

	"github.com/rdmaconn/rdmaconn/qos"
)

// A PathRecord describes one path between two ports.
type PathRecord struct {
	ServiceID    uint64
	DGID, SGID   netip.Addr
	DLID, SLID   uint16
	FlowLabel    uint32
	HopLimit     uint8
	TrafficClass uint8
	Reversible   bool
	// NumPaths is the most paths that a query wants, up to MaxNumPaths.
	NumPaths     uint8
	PartitionKey uint16
	QoSClass     uint16
	ServiceLevel uint8
	// MTU, Rate and PacketLifetime are written with the selector "exactly".
	MTU            MTU
	Rate           Rate
	PacketLifetime uint8
	// Preference is lower for better paths.
	Preference uint8
}

// MaxNumPaths is the most paths that a query can ask for by number.
const MaxNumPaths = 127

// The fields of a PathRecord.
const (
	PathServiceID    Mask = 3 << 0
	PathDGID         Mask = 1 << 2
	PathSGID         Mask = 1 << 3
	PathDLID         Mask = 1 << 4
	PathSLID         Mask = 1 << 5
	PathReversible   Mask = 1 << 11
	PathNumPaths     Mask = 1 << 12
	PathPartitionKey Mask = 1 << 13
	PathQoSClass     Mask = 1 << 14
)

const (
	selectExactly = 2 << 6
	selectedValue = 1<<6 - 1
	flowLabelMask = 1<<20 - 1
)

// Attribute implements [Record].
func (PathRecord) Attribute() Attribute { return AttrPath }

func (PathRecord) size() int { return 64 }

func (r PathRecord) put(b []byte) {
	be.PutUint64(b, r.ServiceID)
	putGID(b[8:], r.DGID)
	putGID(b[24:], r.SGID)
	be.PutUint16(b[40:], r.DLID)
	be.PutUint16(b[42:], r.SLID)
	be.PutUint32(b[44:], r.FlowLabel&flowLabelMask<<8|uint32(r.HopLimit))
	b[48] = r.TrafficClass
	b[49] = bit(r.Reversible)<<7 | r.NumPaths&MaxNumPaths
	be.PutUint16(b[50:], r.PartitionKey)
	be.PutUint16(b[52:], r.QoSClass<<4|uint16(r.ServiceLevel&0xf))
	b[54] = selectExactly | byte(r.MTU)&selectedValue
	b[55] = selectExactly | byte(r.Rate)&selectedValue
	b[56] = selectExactly | r.PacketLifetime&selectedValue
	b[57] = r.Preference
}

func (PathRecord) decode(b []byte) PathRecord {
	return PathRecord{
		ServiceID:      be.Uint64(b),
		DGID:           gid(b[8:]),
		SGID:           gid(b[24:]),
		DLID:           be.Uint16(b[40:]),
		SLID:           be.Uint16(b[42:]),
		FlowLabel:      be.Uint32(b[44:]) >> 8 & flowLabelMask,
		HopLimit:       b[47],
		TrafficClass:   b[48],
		Reversible:     b[49]>>7 != 0,
		NumPaths:       b[49] & MaxNumPaths,
		PartitionKey:   be.Uint16(b[50:]),
		QoSClass:       be.Uint16(b[52:]) >> 4,
		ServiceLevel:   b[53] & 0xf,
		MTU:            MTU(b[54] & selectedValue),
		Rate:           Rate(b[55] & selectedValue),
		PacketLifetime: b[56] & selectedValue,
		Preference:     b[57],
	}
}

// An MTU is the code of a path's largest payload. It has InfiniBand's five codes,
// and two more that only Omni-Path uses.
type MTU uint8

// mtuBytes holds each code's size.
var mtuBytes = []int{0, 256, 512, 1024, 2048, 4096, 8192, 10240}

// MTUWithin returns the code of the largest MTU that is at most n bytes, or 0.
func MTUWithin(n int) MTU {
	m := MTU(len(mtuBytes) - 1)
	for m > 0 && m.Bytes() > n {
		m--
	}
	return m
}

// Bytes returns the size, or 0 if the code is unknown.
func (m MTU) Bytes() int {
	if int(m) >= len(mtuBytes) {
		return 0
	}
	return mtuBytes[m]
}

// A Rate is the code of a path's nominal speed.
type Rate uint8

// megabits holds each code's speed.
var megabits = []qos.Rate{
	2: 2500, 10e3, 30e3, 5e3, 20e3, 40e3, 60e3, 80e3, 120e3, 14e3, 56e3, 112e3, 168e3,
	25e3, 100e3, 200e3, 300e3, 28e3, 50e3, 400e3, 600e3, 800e3, 1200e3,
}

// RateOf returns the code of the highest speed within limit, or 0.
func RateOf(limit qos.Rate) Rate {
	var best qos.Rate
	for _, m := range megabits {
		if m*qos.Mbps <= limit {
			best = max(best, m)
		}
	}
	return Rate(slices.Index(megabits, best))
}

// Speed returns the speed, or 0 if the code is unknown.
func (r Rate) Speed() qos.Rate {
	if int(r) >= len(megabits) {
		return 0
	}
	return megabits[r] * qos.Mbps
}

func gid(b []byte) netip.Addr { return netip.AddrFrom16([16]byte(b)) }

func putGID(b []byte, a netip.Addr) { *(*[16]byte)(b) = a.As16() }

func bit(set bool) byte {
	if set {
		return 1
	}
	return 0
}
