package rdmacore

import (
	"encoding/binary"
	"math/bits"
	"net/netip"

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

// decode returns the kernel's path in the public form.
func (r *ibvSAPathRec) decode() provider.InfiniBandPath {
	p := provider.InfiniBandPath{
		SourceGID: netip.AddrFrom16(r.sgid), DestinationGID: netip.AddrFrom16(r.dgid),
		SourceLID: binary.BigEndian.Uint16(r.slid[:]), DestinationLID: binary.BigEndian.Uint16(r.dlid[:]),
		PartitionKey: binary.BigEndian.Uint16(r.pkey[:]), ServiceLevel: r.sl,
		TrafficClass: r.trafficClass, HopLimit: r.hopLimit,
		MTU: mad.MTU(r.mtu).Bytes(), PacketLifetime: r.lifetime,
	}
	if int(r.rate) < len(rates) {
		p.Rate = rates[r.rate]
	}
	return p
}

// encodePath returns the option that makes the kernel take a path.
func encodePath(p *provider.InfiniBandPath, flowLabel uint32) *ibvPathData {
	const exactly, reversible = 2 << 6, 1 << 7
	d := &ibvPathData{
		flags: primaryPath, sgid: p.SourceGID.As16(), dgid: p.DestinationGID.As16(),
		trafficClass: p.TrafficClass, reversible: reversible | 1,
		mtu:      exactly | uint8(mad.MTUWithin(p.MTU)),
		rate:     exactly | rateCode(p.Rate),
		lifetime: exactly | p.PacketLifetime&0x3f,
	}
	binary.BigEndian.PutUint16(d.slid[:], p.SourceLID)
	binary.BigEndian.PutUint16(d.dlid[:], p.DestinationLID)
	binary.BigEndian.PutUint32(d.flowAndHops[:], flowLabel&0xfffff<<8|uint32(p.HopLimit))
	binary.BigEndian.PutUint16(d.pkey[:], p.PartitionKey)
	binary.BigEndian.PutUint16(d.classAndSL[:], p.QoSClass<<4|uint16(p.ServiceLevel&0xf))
	return d
}

// networkOrder turns immediate data into the form that verbs holds it in, or
// back. The architectures that have devices here are all little-endian.
func networkOrder(imm uint32) uint32 { return bits.ReverseBytes32(imm) }
