package rdmacore

import (
	"encoding/binary"
	"net/netip"

	"github.com/rdmaconn/rdmaconn/internal/backend/rdmacore/ffi"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

// rates are the speeds that a PathRecord's rate codes stand for.
var rates = [...]qos.Rate{
	2: 2500 * qos.Mbps, 3: 10 * qos.Gbps, 4: 30 * qos.Gbps, 5: 5 * qos.Gbps, 6: 20 * qos.Gbps,
	7: 40 * qos.Gbps, 8: 60 * qos.Gbps, 9: 80 * qos.Gbps, 10: 120 * qos.Gbps, 11: 14 * qos.Gbps,
	12: 56 * qos.Gbps, 13: 112 * qos.Gbps, 14: 168 * qos.Gbps, 15: 25 * qos.Gbps, 16: 100 * qos.Gbps,
	17: 200 * qos.Gbps, 18: 300 * qos.Gbps, 19: 28 * qos.Gbps, 20: 50 * qos.Gbps, 21: 400 * qos.Gbps,
	22: 600 * qos.Gbps, 23: 800 * qos.Gbps, 24: 1200 * qos.Gbps,
}

// rateCode returns the code of r, or 0, which means the port's own speed.
func rateCode(r qos.Rate) uint8 {
	for code, rate := range rates {
		if rate == r {
			return uint8(code)
		}
	}
	return 0
}

// decodePath returns the kernel's path in the public form.
func decodePath(r *ffi.PathRec) *provider.InfiniBandPath {
	p := &provider.InfiniBandPath{
		SourceGID:      netip.AddrFrom16(r.SGID),
		DestinationGID: netip.AddrFrom16(r.DGID),
		SourceLID:      binary.BigEndian.Uint16(r.SLID[:]),
		DestinationLID: binary.BigEndian.Uint16(r.DLID[:]),
		PartitionKey:   binary.BigEndian.Uint16(r.PKey[:]),
		ServiceLevel:   r.SL,
		TrafficClass:   r.TrafficClass,
		HopLimit:       r.HopLimit,
		MTU:            mad.MTU(r.MTU).Bytes(),
		PacketLifetime: r.Lifetime,
	}
	if int(r.Rate) < len(rates) {
		p.Rate = rates[r.Rate]
	}
	return p
}

// encodePath returns the value of the option that makes the kernel use a path.
func encodePath(p *provider.InfiniBandPath, flowLabel uint32) *ffi.PathData {
	const (
		exactly    = 2 << 6 // the selector in the top bits of the MTU, the rate and the lifetime
		reversible = 1 << 7
		numPaths   = 1
	)
	d := &ffi.PathData{
		Flags:        ffi.PrimaryPath,
		SGID:         p.SourceGID.As16(),
		DGID:         p.DestinationGID.As16(),
		TrafficClass: p.TrafficClass,
		Reversible:   reversible | numPaths,
		MTU:          exactly | uint8(mad.MTUWithin(p.MTU)),
		Rate:         exactly | rateCode(p.Rate),
		Lifetime:     exactly | p.PacketLifetime&0x3f,
	}
	binary.BigEndian.PutUint16(d.SLID[:], p.SourceLID)
	binary.BigEndian.PutUint16(d.DLID[:], p.DestinationLID)
	binary.BigEndian.PutUint32(d.FlowAndHops[:], (flowLabel&0xfffff)<<8|uint32(p.HopLimit))
	binary.BigEndian.PutUint16(d.PKey[:], p.PartitionKey)
	binary.BigEndian.PutUint16(d.ClassAndSL[:], p.QoSClass<<4|uint16(p.ServiceLevel&0xf))
	return d
}
