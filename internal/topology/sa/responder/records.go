package responder

import (
	"encoding/binary"
	"net/netip"

	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
	"github.com/rdmaconn/rdmaconn/qos"
)

// query returns the records that match a request.
func (s snapshot) query(m samad.Message) ([]samad.Record, samad.Status) {
	switch m.Attribute {
	case samad.AttrPath:
		return match(m, s.paths)
	case samad.AttrNode:
		return match(m, s.nodes)
	case samad.AttrLink:
		return match(m, s.links)
	case samad.AttrLFT:
		return match(m, s.forwardingTable)
	case samad.AttrPortInfo:
		return match(m, s.portInfos)
	}
	return nil, samad.StatusUnsupported
}

// match decodes the record in m, and calls find for the records that match it.
func match[R samad.Decodable[R]](
	m samad.Message, find func(R, request) ([]samad.Record, samad.Status),
) ([]samad.Record, samad.Status) {
	want, err := samad.Decode[R](m.Data)
	if err != nil {
		return nil, samad.StatusInvalid
	}
	return find(want, request(m))
}

// A request is a query. Its mask says which fields of its record have to match.
type request samad.Message

func (r request) has(fields samad.Mask) bool { return r.Mask&fields == fields }

// allows reports whether a field either matches or is not in the mask.
func (r request) allows(field samad.Mask, matches bool) bool { return matches || !r.has(field) }

func (s snapshot) nodes(want samad.NodeRecord, r request) (records []samad.Record, _ samad.Status) {
	numPorts := map[uint64]uint8{}
	listed := map[uint16]bool{}
	for _, p := range s.ports {
		numPorts[p.NodeGUID] = max(numPorts[p.NodeGUID], p.Number)
	}
	for _, p := range s.ports {
		if listed[p.LID] || !r.allows(samad.NodeLID, p.hasLID(want.LID)) {
			continue
		}
		listed[p.LID] = true
		n := samad.NodeRecord{
			LID:         p.LID,
			Type:        samad.Switch,
			NumPorts:    numPorts[p.NodeGUID],
			SystemGUID:  p.NodeGUID,
			NodeGUID:    p.NodeGUID,
			PortGUID:    p.NodeGUID,
			Description: p.Name,
		}
		if !p.Switch {
			gid := p.GID.As16()
			n.Type = samad.Adapter
			n.Port = p.Number
			n.PortGUID = binary.BigEndian.Uint64(gid[8:])
		}
		records = append(records, n)
	}
	return records, 0
}

func (s snapshot) links(want samad.LinkRecord, r request) (records []samad.Record, _ samad.Status) {
	for _, p := range s.ports {
		if r.allows(samad.LinkFromLID, p.hasLID(want.FromLID)) &&
			r.allows(samad.LinkFromPort, p.Number == want.FromPort) &&
			r.allows(samad.LinkToLID, p.PeerLID == want.ToLID) &&
			r.allows(samad.LinkToPort, p.PeerNumber == want.ToPort) {
			link := samad.LinkRecord{FromLID: p.LID, FromPort: p.Number, ToLID: p.PeerLID, ToPort: p.PeerNumber}
			records = append(records, link)
		}
	}
	return records, 0
}

func (s snapshot) forwardingTable(want samad.LFTRecord, r request) ([]samad.Record, samad.Status) {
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

func (s snapshot) portInfos(want samad.PortInfoRecord, r request) (records []samad.Record, _ samad.Status) {
	for _, p := range s.ports {
		if !r.allows(samad.PortInfoLID, p.hasLID(want.LID)) || !r.allows(samad.PortInfoPort, p.Number == want.Port) {
			continue
		}
		info := samad.PortInfoRecord{LID: p.LID, Port: p.Number, LMC: p.LMC, Lanes: 1, LaneRate: minRate}
		// Find the width and lane speed that come closest to the cable's rate.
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
func (s snapshot) paths(want samad.PathRecord, r request) (records []samad.Record, _ samad.Status) {
	if r.Mask&(samad.PathSGID|samad.PathSLID) == 0 || r.Mask&(samad.PathDGID|samad.PathDLID) == 0 {
		return nil, samad.StatusTooFewFields
	}
	if !r.has(samad.PathSGID) {
		want.SGID = s.gidOf(want.SLID)
	}
	if !r.has(samad.PathDGID) {
		want.DGID = s.gidOf(want.DLID)
	}
	if !want.SGID.IsValid() || !want.DGID.IsValid() {
		return nil, 0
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
			p.SLID = src.LID + i
			p.DLID = dst.LID + (i+shift)%(1<<dst.LMC)
			if !r.allows(samad.PathSLID, p.SLID == want.SLID) || !r.allows(samad.PathDLID, p.DLID == want.DLID) {
				continue
			}
			// The rate and MTU are those of the forward route only, as in OpenSM.
			rate, mtu, forward := s.traceRoute(src, dst, p.DLID)
			_, _, back := s.traceRoute(dst, src, p.SLID)
			if !forward || !back {
				continue
			}
			p.Rate = samad.RateOf(max(capped(rate, policy.Rate), minRate))
			p.MTU = samad.MTUWithin(capped(mtu, policy.MTU))
			p.ServiceLevel = policy.ServiceLevel
			p.PacketLifetime = policy.PacketLifetime
			p.Reversible = true
			p.NumPaths = 0
			p.Preference = uint8(2 * min(shift, 1)) // lower is better
			records = append(records, p)
			if r.Method == samad.Get || (r.has(samad.PathNumPaths) && len(records) == int(want.NumPaths)) {
				return records, 0
			}
		}
	}
	return records, 0
}

// gidOf returns the GID of the host's port that has lid, or the zero Addr.
func (s snapshot) gidOf(lid uint16) netip.Addr {
	for _, p := range s.ports {
		if p.hasLID(lid) {
			return p.GID
		}
	}
	return netip.Addr{}
}

// capped returns v, but at most limit unless that is zero.
func capped[T int | qos.Rate](v, limit T) T {
	if limit == 0 {
		return v
	}
	return min(v, limit)
}
