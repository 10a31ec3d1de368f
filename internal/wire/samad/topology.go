package samad

import (
	"strings"

	"github.com/rdmaconn/rdmaconn/qos"
)

// A NodeRecord describes a switch, or one port of an adapter.
type NodeRecord struct {
	// LID is the base LID.
	LID      uint16
	Type     NodeType
	NumPorts uint8
	// SystemGUID is shared by the nodes of one card or chassis, or is zero.
	SystemGUID, NodeGUID, PortGUID uint64
	// Port is the number of an adapter's port.
	Port uint8
	// Description is up to 64 bytes of free text, set by the node's owner.
	Description string
}

// A NodeType is a kind of node.
type NodeType uint8

// The kinds of node.
const (
	Adapter NodeType = iota + 1
	Switch
	Router
)

// NodeLID is the LID field of a NodeRecord. It matches any of a port's LIDs.
const NodeLID Mask = 1 << 0

// Attribute implements [Record].
func (NodeRecord) Attribute() Attribute { return AttrNode }

func (NodeRecord) size() int { return 108 }

func (r NodeRecord) put(b []byte) {
	be.PutUint16(b, r.LID)
	b[4], b[5] = 1, 1 // the node's base and class versions
	b[6], b[7] = byte(r.Type), r.NumPorts
	be.PutUint64(b[8:], r.SystemGUID)
	be.PutUint64(b[16:], r.NodeGUID)
	be.PutUint64(b[24:], r.PortGUID)
	b[40] = r.Port
	copy(b[44:108], r.Description)
}

func (NodeRecord) decode(b []byte) NodeRecord {
	description, _, _ := strings.Cut(string(b[44:108]), "\x00")
	return NodeRecord{
		LID: be.Uint16(b), Type: NodeType(b[6]), NumPorts: b[7],
		SystemGUID: be.Uint64(b[8:]), NodeGUID: be.Uint64(b[16:]), PortGUID: be.Uint64(b[24:]),
		Port: b[40], Description: description,
	}
}

// A LinkRecord describes one direction of a cable.
type LinkRecord struct {
	FromLID, ToLID   uint16
	FromPort, ToPort uint8
}

// The fields of a LinkRecord.
const (
	LinkFromLID Mask = 1 << iota
	LinkFromPort
	LinkToPort
	LinkToLID
)

// Attribute implements [Record].
func (LinkRecord) Attribute() Attribute { return AttrLink }

func (LinkRecord) size() int { return 6 }

func (r LinkRecord) put(b []byte) {
	be.PutUint16(b, r.FromLID)
	b[2], b[3] = r.FromPort, r.ToPort
	be.PutUint16(b[4:], r.ToLID)
}

func (LinkRecord) decode(b []byte) LinkRecord {
	return LinkRecord{FromLID: be.Uint16(b), FromPort: b[2], ToPort: b[3], ToLID: be.Uint16(b[4:])}
}

const (
	// LFTBlock is the number of LIDs in one block of a forwarding table.
	LFTBlock = 64
	// NoPort is the forwarding table's entry for a LID that has no route.
	NoPort = 0xff
)

// An LFTRecord is one block of a switch's linear forwarding table.
type LFTRecord struct {
	// LID is the switch's LID.
	LID   uint16
	Block uint16
	// Ports holds the output port for each LID from Block × LFTBlock on.
	Ports [LFTBlock]uint8
}

// The fields of an LFTRecord.
const (
	LFTLID Mask = 1 << iota
	LFTBlockNumber
)

// Attribute implements [Record].
func (LFTRecord) Attribute() Attribute { return AttrLFT }

func (LFTRecord) size() int { return 8 + LFTBlock }

func (r LFTRecord) put(b []byte) {
	be.PutUint16(b, r.LID)
	be.PutUint16(b[2:], r.Block)
	copy(b[8:], r.Ports[:])
}

func (LFTRecord) decode(b []byte) LFTRecord {
	return LFTRecord{LID: be.Uint16(b), Block: be.Uint16(b[2:]), Ports: [LFTBlock]uint8(b[8:])}
}

// A PortInfoRecord describes one port of an adapter or a switch. It is written
// with the option that asks for extended link speeds.
type PortInfoRecord struct {
	// LID is the base LID of the port or of its switch.
	LID  uint16
	Port uint8
	// LMC, the LID mask control, gives an adapter's port 2^LMC LIDs.
	LMC uint8
	// Lanes and LaneRate are the link's active width and nominal speed. Each is
	// zero if its code is unknown.
	Lanes    int
	LaneRate qos.Rate
}

// The fields of a PortInfoRecord.
const (
	PortInfoLID Mask = 1 << iota
	PortInfoPort
	PortInfoOptions
)

const (
	wantExtendedSpeeds = 0x80
	// These are offsets in the record. Each generation of links added a field of its own
	// for the speed. The newest one that is not zero applies.
	speedByte     = 4 + 35
	extSpeedByte  = 4 + 62
	ext2SpeedByte = 4 + 56
	widthByte     = 4 + 31
	lmcByte       = 4 + 34

	// xdr is the speed of one lane of an XDR link.
	xdr = 200 * qos.Gbps
)

var (
	widths    = map[byte]int{1: 1, 2: 4, 4: 8, 8: 12, 16: 2}
	speeds    = map[byte]qos.Rate{1: 2500 * qos.Mbps, 2: 5 * qos.Gbps, 4: 10 * qos.Gbps}
	extSpeeds = map[byte]qos.Rate{1: 14 * qos.Gbps, 2: 25 * qos.Gbps, 4: 50 * qos.Gbps, 8: 100 * qos.Gbps}
)

// Rate returns the link's nominal speed, or zero if that is unknown.
func (r PortInfoRecord) Rate() qos.Rate { return qos.Rate(r.Lanes) * r.LaneRate }

// Attribute implements [Record].
func (PortInfoRecord) Attribute() Attribute { return AttrPortInfo }

func (PortInfoRecord) size() int { return 68 }

func (r PortInfoRecord) put(b []byte) {
	be.PutUint16(b, r.LID)
	b[2], b[3] = r.Port, wantExtendedSpeeds
	b[widthByte] = codeOf(widths, r.Lanes)
	b[lmcByte] = r.LMC & 7
	b[speedByte] = codeOf(speeds, r.LaneRate) << 4
	b[extSpeedByte] = codeOf(extSpeeds, r.LaneRate) << 4
	b[ext2SpeedByte] = bit(r.LaneRate == xdr) << 5
}

func (PortInfoRecord) decode(b []byte) PortInfoRecord {
	r := PortInfoRecord{LID: be.Uint16(b), Port: b[2], LMC: b[lmcByte] & 7, Lanes: widths[b[widthByte]]}
	switch {
	case b[ext2SpeedByte]>>5&3 != 0:
		r.LaneRate = xdr
	case b[extSpeedByte]>>4 != 0:
		r.LaneRate = extSpeeds[b[extSpeedByte]>>4]
	default:
		r.LaneRate = speeds[b[speedByte]>>4]
	}
	return r
}

func codeOf[V comparable](codes map[byte]V, value V) byte {
	for code, v := range codes {
		if v == value {
			return code
		}
	}
	return 0
}
