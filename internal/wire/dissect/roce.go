// Package dissect has gopacket layers for RoCEv2, InfiniBand links and the
// connection manager's datagrams, for tests. It shares no code with the codecs
// that it checks: they walk fields in order, and it looks them up by offset.
//
// roce.go has the packet headers, mad.go the datagrams, and capture.go reads and writes
// pcap files. The package has no locks or goroutines.
package dissect

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
)

// The layer types.
var (
	LayerTypeLRH = register(1700, "LRH", decodeLRH)
	LayerTypeBTH = register(1701, "BTH", decodeBTH)
	LayerTypeMAD = register(1702, "MAD", decodeMAD)
)

func register(n int, name string, decode gopacket.DecodeFunc) gopacket.LayerType {
	return gopacket.RegisterLayerType(n, gopacket.LayerTypeMetadata{Name: name, Decoder: decode})
}

const (
	rocePort      = 4791
	linkERF       = 197
	erfInfiniBand = 21
	udSend        = 0x64
	udSendImm     = 0x65
)

func init() { layers.RegisterUDPPortLayerType(rocePort, LayerTypeBTH) }

var (
	be       = binary.BigEndian
	errShort = errors.New("packet too short")
)

// An LRH is the local route header of a packet on an InfiniBand link.
type LRH struct {
	layers.BaseLayer
	ServiceLevel       uint8
	DestLID, SourceLID uint16
}

// LayerType returns LayerTypeLRH.
func (*LRH) LayerType() gopacket.LayerType { return LayerTypeLRH }

func decodeLRH(b []byte, p gopacket.PacketBuilder) error {
	if len(b) < 10 {
		return errShort
	}
	// The length is in words, and leaves out the two bytes of the variant CRC.
	if n := int(be.Uint16(b[4:])&0x7ff) * 4; n != len(b)-2 || b[1]&3 != 2 {
		return fmt.Errorf("LRH with length %d and next header %d on %d bytes", n, b[1]&3, len(b))
	}
	p.AddLayer(&LRH{
		BaseLayer:    layers.BaseLayer{Contents: b[:8], Payload: b[8 : len(b)-2]},
		ServiceLevel: b[1] >> 4, DestLID: be.Uint16(b[2:]), SourceLID: be.Uint16(b[6:]),
	})
	return p.NextDecoder(gopacket.DecodeFunc(decodeBTH))
}

// A BTH is the base transport header, with the DETH of a datagram and the ICRC.
// Other extended headers are left in its payload.
type BTH struct {
	layers.BaseLayer
	Opcode         uint8
	PKey           uint16
	DestQP, PSN    uint32
	QKey, SourceQP uint32
	ICRC           uint32
}

// LayerType returns LayerTypeBTH.
func (*BTH) LayerType() gopacket.LayerType { return LayerTypeBTH }

func decodeBTH(b []byte, p gopacket.PacketBuilder) error {
	if len(b) < 16 {
		return errShort
	}
	h := &BTH{
		Opcode: b[0], PKey: be.Uint16(b[2:]), DestQP: be.Uint32(b[4:]) & 0xffffff, PSN: be.Uint32(b[8:]) & 0xffffff,
		ICRC: binary.LittleEndian.Uint32(b[len(b)-4:]),
	}
	pad := int(b[1] >> 4 & 3)
	start, end := 12, len(b)-4-pad
	datagram := h.Opcode == udSend || h.Opcode == udSendImm
	if datagram {
		start += 8
	}
	if end < start {
		return errShort
	}
	if datagram {
		h.QKey, h.SourceQP = be.Uint32(b[12:]), be.Uint32(b[16:])&0xffffff
	}
	h.Contents, h.Payload = b[:start], b[start:end]
	p.AddLayer(h)
	if datagram && h.DestQP == 1 {
		return p.NextDecoder(gopacket.DecodeFunc(decodeMAD))
	}
	return p.NextDecoder(gopacket.DecodePayload)
}

// ICRC computes the invariant CRC that a decoded packet should have.
func ICRC(p gopacket.Packet) uint32 {
	covered := bytes.Repeat([]byte{0xff}, 8) // RoCE has these in place of an LRH
	// add covers b, with ones in the bytes that may change on the way.
	add := func(b []byte, variant ...int) {
		at := len(covered)
		covered = append(covered, b...)
		for _, i := range variant {
			covered[at+i] = 0xff
		}
	}
	var transport []byte
	for _, l := range p.Layers() {
		switch l := l.(type) {
		case *layers.IPv4:
			add(l.Contents, 1, 8, 10, 11)
		case *layers.IPv6:
			add(l.Contents, 1, 2, 3, 7)
			covered[8] |= 0x0f
		case *layers.UDP:
			add(l.Contents, 6, 7)
			transport = l.Payload
		case *LRH: // with no GRH after it, only its virtual lane may change
			copy(covered, l.Contents)
			covered[0] |= 0xf0
			transport = l.Payload
		}
	}
	add(transport[:len(transport)-4], 4)
	return crc32.ChecksumIEEE(covered)
}
