package responder

import (
	"encoding/binary"
	"net/netip"

	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A Topology is a subnet as its manager last saw it.
type Topology interface {
	// Ports lists both ends of every working cable, in a stable order.
	Ports() []Port
	// OutPort returns the port by which the switch with the given LID sends
	// packets for dlid, or samad.NoPort.
	OutPort(switchLID, dlid uint16) uint8
	// Policy returns what the subnet grants a service ID and a QoS class.
	Policy(serviceID uint64, qosClass uint16) Policy
}

// A Port is one end of a cable.
type Port struct {
	// NodeGUID and Name are those of the adapter or the switch.
	NodeGUID uint64
	Name     string
	Switch   bool
	// Number counts from 1.
	Number uint8
	// LID is the first of a host port's 2^LMC, or the switch's only one.
	LID uint16
	LMC uint8
	// GID is a host port's.
	GID netip.Addr
	// Rate is the cable's. Records round it down to a speed that InfiniBand has,
	// and to no less than 2.5 Gb/s.
	Rate qos.Rate
	// MTU is in bytes.
	MTU int
	// PeerLID and PeerNumber are the LID and Number of the cable's other end.
	PeerLID    uint16
	PeerNumber uint8
}

// A Policy is what a path is granted.
type Policy struct {
	ServiceLevel   uint8
	PacketLifetime uint8
	// MTU and Rate, unless zero, cap the path's.
	MTU  int
	Rate qos.Rate
}

const (
	slowest             = 2500 * qos.Mbps
	defaultPartitionKey = 0xffff
	maxHops             = 64
)

type portID struct {
	lid    uint16
	number uint8
}

// A subnet is a Topology at one moment.
type subnet struct {
	Topology
	ports []Port
	byID  map[portID]*Port
}

func index(t Topology) subnet {
	s := subnet{Topology: t, ports: t.Ports()}
	s.byID = make(map[portID]*Port, len(s.ports))
	for i := range s.ports {
		s.byID[portID{s.ports[i].LID, s.ports[i].Number}] = &s.ports[i]
	}
	return s
}

func (p *Port) owns(lid uint16) bool { return lid >= p.LID && int(lid-p.LID) < 1<<p.LMC }

// query returns the records that match a request.
func (s subnet) query(m samad.Message) ([]samad.Record, samad.Status) {
	switch m.Attribute {
	case samad.AttrPath:
		return match(m, s.paths)
	case samad.AttrNode:
		return match(m, s.nodes)
	case samad.AttrLink:
		return match(m, s.links)
	case samad.AttrLFT:
		return match(m, s.forwarding)
	case samad.AttrPortInfo:
		return match(m, s.portInfos)
	}
	return nil, samad.StatusUnsupported
}

func match[R samad.Decodable[R]](m samad.Message, find func(R, request) ([]samad.Record, samad.Status)) ([]samad.Record, samad.Status) {
	want, err := samad.Decode[R](m.Data)
	if err != nil {
		return nil, samad.StatusInvalid
	}
	return find(want, request(m))
}

type request samad.Message

func (r request) has(fields samad.Mask) bool { return r.Mask&fields == fields }

// allows reports whether a field matches, or need not.
func (r request) allows(field samad.Mask, matches bool) bool { return matches || !r.has(field) }

func (s subnet) nodes(want samad.NodeRecord, r request) (records []samad.Record, _ samad.Status) {
	numPorts, listed := map[uint64]uint8{}, map[uint16]bool{}
	for _, p := range s.ports {
		numPorts[p.NodeGUID] = max(numPorts[p.NodeGUID], p.Number)
	}
	for _, p := range s.ports {
		if listed[p.LID] || !r.allows(samad.NodeLID, p.owns(want.LID)) {
			continue
		}
		listed[p.LID] = true
		n := samad.NodeRecord{
			LID: p.LID, Type: samad.Switch, NumPorts: numPorts[p.NodeGUID],
			SystemGUID: p.NodeGUID, NodeGUID: p.NodeGUID, PortGUID: p.NodeGUID, Description: p.Name,
		}
		if gid := p.GID.As16(); !p.Switch {
			n.Type, n.Port, n.PortGUID = samad.Adapter, p.Number, binary.BigEndian.Uint64(gid[8:])
		}
		records = append(records, n)
	}
	return records, 0
}

func (s subnet) links(want samad.LinkRecord, r request) (records []samad.Record, _ samad.Status) {
	for _, p := range s.ports {
		if r.allows(samad.LinkFromLID, p.owns(want.FromLID)) && r.allows(samad.LinkFromPort, p.Number == want.FromPort) &&
			r.allows(samad.LinkToLID, p.PeerLID == want.ToLID) && r.allows(samad.LinkToPort, p.PeerNumber == want.ToPort) {
			records = append(records, samad.LinkRecord{FromLID: p.LID, FromPort: p.Number, ToLID: p.PeerLID, ToPort: p.PeerNumber})
		}
	}
	return records, 0
}

func (s subnet) forwarding(want samad.LFTRecord, r request) ([]samad.Record, samad.Status) {
	if !r.has(samad.LFTLID | samad.LFTBlockNumber) {
		return nil, samad.StatusTooFewFields
	}
	for _, p := range s.ports {
		if p.Switch && p.LID == want.LID {
			for i := range want.Ports {
				want.Ports[i] = s.OutPort(p.LID, want.Block*samad.LFTBlock+uint16(i))
			}
			return []samad.Record{want}, 0
		}
	}
	return nil, 0
}

func (s subnet) portInfos(want samad.PortInfoRecord, r request) (records []samad.Record, _ samad.Status) {
	for _, p := range s.ports {
		if !r.allows(samad.PortInfoLID, p.owns(want.LID)) || !r.allows(samad.PortInfoPort, p.Number == want.Port) {
			continue
		}
		info := samad.PortInfoRecord{LID: p.LID, Port: p.Number, LMC: p.LMC, Lanes: 1, LaneRate: slowest}
		for _, lanes := range []int{4, 1, 2, 8, 12} {
			for _, megabits := range []qos.Rate{2500, 5e3, 10e3, 14e3, 25e3, 50e3, 100e3, 200e3} {
				if rate := qos.Rate(lanes) * megabits * qos.Mbps; rate <= p.Rate && rate > info.Rate() {
					info.Lanes, info.LaneRate = lanes, megabits*qos.Mbps
				}
			}
		}
		records = append(records, info)
	}
	return records, 0
}

// paths lists the pairs of LIDs with equal offsets first, as OpenSM does.
func (s subnet) paths(want samad.PathRecord, r request) (records []samad.Record, _ samad.Status) {
	if !r.has(samad.PathSGID | samad.PathDGID) {
		return nil, samad.StatusTooFewFields
	}
	src, dst := s.host(want.SGID), s.host(want.DGID)
	if src == nil || dst == nil {
		return nil, samad.StatusInvalidGID
	}
	if !r.has(samad.PathPartitionKey) {
		want.PartitionKey = defaultPartitionKey
	}
	policy := s.Policy(want.ServiceID, want.QoSClass)
	for shift := range uint16(1) << dst.LMC {
		for i := range uint16(1) << src.LMC {
			p := want
			p.SLID, p.DLID = src.LID+i, dst.LID+(i+shift)%(1<<dst.LMC)
			if !r.allows(samad.PathSLID, p.SLID == want.SLID) || !r.allows(samad.PathDLID, p.DLID == want.DLID) {
				continue
			}
			// The figures are the forward route's alone, as OpenSM's are.
			rate, mtu, forward := s.follow(src, dst, p.DLID)
			if _, _, back := s.follow(dst, src, p.SLID); !forward || !back {
				continue
			}
			p.Rate, p.MTU = samad.RateOf(max(capped(rate, policy.Rate), slowest)), mad.MTUWithin(capped(mtu, policy.MTU))
			p.ServiceLevel, p.PacketLifetime = policy.ServiceLevel, policy.PacketLifetime
			p.Reversible, p.NumPaths, p.Preference = true, 0, uint8(2*min(shift, 1))
			records = append(records, p)
			if r.Method == samad.Get || r.has(samad.PathNumPaths) && len(records) == int(want.NumPaths) {
				return records, 0
			}
		}
	}
	return records, 0
}

func (s subnet) host(gid netip.Addr) *Port {
	for i := range s.ports {
		if !s.ports[i].Switch && s.ports[i].GID == gid {
			return &s.ports[i]
		}
	}
	return nil
}

// follow returns the least rate and MTU on the way from src to dst's LID dlid.
func (s subnet) follow(src, dst *Port, dlid uint16) (rate qos.Rate, mtu int, ok bool) {
	rate, mtu = src.Rate, min(src.MTU, dst.MTU)
	if src == dst {
		return rate, mtu, true
	}
	for out, hops := src, 0; out != nil && hops < maxHops; hops++ {
		rate, mtu = min(rate, out.Rate), min(mtu, out.MTU)
		in := s.byID[portID{out.PeerLID, out.PeerNumber}]
		if in == nil || !in.Switch {
			return rate, mtu, in == dst
		}
		out = s.byID[portID{in.LID, s.OutPort(in.LID, dlid)}]
	}
	return 0, 0, false
}

func capped[T int | qos.Rate](v, limit T) T {
	if limit == 0 {
		return v
	}
	return min(v, limit)
}
