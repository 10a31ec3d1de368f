package rdmacore

import (
	"cmp"
	"encoding/binary"
	"net/netip"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
	"github.com/rdmaconn/rdmaconn/provider"
)

// decodePath returns the kernel's path in the public form.
func decodePath(r *ffi.PathRec) *provider.InfiniBandPath {
	return &provider.InfiniBandPath{
		SourceGID:      netip.AddrFrom16(r.SGID),
		DestinationGID: netip.AddrFrom16(r.DGID),
		SourceLID:      binary.BigEndian.Uint16(r.SLID[:]),
		DestinationLID: binary.BigEndian.Uint16(r.DLID[:]),
		PartitionKey:   binary.BigEndian.Uint16(r.PKey[:]),
		ServiceLevel:   r.SL,
		TrafficClass:   r.TrafficClass,
		HopLimit:       r.HopLimit,
		MTU:            samad.MTU(r.MTU).Bytes(),
		Rate:           samad.Rate(r.Rate).Speed(),
		PacketLifetime: r.Lifetime,
	}
}

// encodePath returns the value of the option that makes the kernel use a path that
// the caller chose.
func encodePath(p *provider.InfiniBandPath, flowLabel uint32) *ffi.PathData {
	r := ffi.PathRec{
		SGID:         p.SourceGID.As16(),
		DGID:         p.DestinationGID.As16(),
		HopLimit:     p.HopLimit,
		TrafficClass: p.TrafficClass,
		SL:           p.ServiceLevel,
		MTU:          uint8(samad.MTUWithin(p.MTU)),
		Rate:         uint8(samad.RateOf(p.Rate)), // 0 means the port's own speed
		Lifetime:     p.PacketLifetime,
	}
	binary.BigEndian.PutUint16(r.SLID[:], p.SourceLID)
	binary.BigEndian.PutUint16(r.DLID[:], p.DestinationLID)
	binary.BigEndian.PutUint16(r.PKey[:], p.PartitionKey)
	return encodeRecord(&r, flowLabel)
}

// encodeRecord returns the value of the option that makes the kernel use r. The codes
// of the MTU and the rate pass through as they are, even those that this package does
// not know. flowLabel replaces r's, unless it is zero.
func encodeRecord(r *ffi.PathRec, flowLabel uint32) *ffi.PathData {
	const (
		exactly    = 2 << 6 // the selector in the top bits of the MTU, the rate and the lifetime
		reversible = 1 << 7
		numPaths   = 1
	)
	d := &ffi.PathData{
		Flags:        ffi.PrimaryPath,
		SGID:         r.SGID,
		DGID:         r.DGID,
		SLID:         r.SLID,
		DLID:         r.DLID,
		PKey:         r.PKey,
		TrafficClass: r.TrafficClass,
		Reversible:   reversible | numPaths,
		ClassAndSL:   [2]byte{1: r.SL & 0xf}, // the QoS class matters only in a query
		MTU:          exactly | r.MTU,
		Rate:         exactly | r.Rate,
		Lifetime:     exactly | r.Lifetime&0x3f,
	}
	flowLabel = cmp.Or(flowLabel, binary.BigEndian.Uint32(r.FlowLabel[:]))
	binary.BigEndian.PutUint32(d.FlowAndHops[:], (flowLabel&0xfffff)<<8|uint32(r.HopLimit))
	return d
}
