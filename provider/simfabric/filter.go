package simfabric

import (
	"net/netip"
	"sync"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
)

// A PacketType says what a packet is for.
type PacketType string

// The types of packet. REQ and those after it are the connection manager's
// messages, under their names in the InfiniBand specification.
const (
	Data     PacketType = "data"     // a connection's data or keepalive
	Ack      PacketType = "ack"      // a positive or negative acknowledgement
	Datagram PacketType = "datagram" // an application's datagram
	REQ      PacketType = "REQ"      // asks for a connection
	MRA      PacketType = "MRA"      // asks for more time to answer
	REJ      PacketType = "REJ"      // refuses or abandons a connection
	REP      PacketType = "REP"      // accepts a connection
	RTU      PacketType = "RTU"      // answers a REP: the connection is ready to use
	DREQ     PacketType = "DREQ"     // ends a connection
	DREP     PacketType = "DREP"     // answers a DREQ
	SIDRReq  PacketType = "SIDR_REQ" // asks for a datagram queue pair
	SIDRRep  PacketType = "SIDR_REP" // answers a SIDRReq
)

var messageTypes = map[uint16]PacketType{
	mad.AttrREQ: REQ, mad.AttrMRA: MRA, mad.AttrREJ: REJ, mad.AttrREP: REP, mad.AttrRTU: RTU,
	mad.AttrDREQ: DREQ, mad.AttrDREP: DREP, mad.AttrSIDRReq: SIDRReq, mad.AttrSIDRRep: SIDRRep,
}

// classify returns a packet's type and payload.
func classify(b []byte) (PacketType, []byte) {
	var p ib.Packet
	err := p.Parse(b)
	switch {
	case err != nil:
		return Data, nil
	case p.Opcode == ib.Acknowledge:
		return Ack, nil
	case !p.Opcode.Is(ib.HasDETH): // only datagrams have this header
		return Data, p.Payload
	}
	if p.DestQP == mad.QPN {
		if h, err := mad.ParseHeader(p.Payload); err == nil && messageTypes[h.Attribute] != "" {
			return messageTypes[h.Attribute], p.Payload
		}
	}
	return Datagram, p.Payload
}

// A Packet is what a filter sees of a packet that is about to leave its port.
type Packet struct {
	Type PacketType
	// From is the sending port, and Source the address that it sends from. To is
	// the destination, or nil if no port has the packet's address or LID.
	From, To *Port
	Source   netip.Addr
	// The LIDs and the service level are zero on Ethernet.
	SourceLID, DestinationLID uint16
	ServiceLevel              uint8
	TrafficClass              uint8
	FlowLabel                 uint32
	// Payload is what follows the transport headers. It is valid only during the
	// call of the filter.
	Payload []byte
}

// A Verdict is what a filter does to a packet. The zero value lets it pass.
type Verdict struct {
	// Drop discards the packet.
	Drop bool
	// Delay holds the packet back, without holding back the packets behind it. It
	// counts as at most 24 hours.
	Delay time.Duration
	// Duplicate also sends a copy, which is not held back.
	Duplicate bool
}

// A filter is the user's function, with a lock that keeps its calls from
// overlapping.
type filter struct {
	mu     sync.Mutex
	decide func(Packet) Verdict
}

// Filter installs decide, which is called for each packet that one host sends to
// another. It replaces any earlier filter. A nil function lets all packets pass.
//
// Calls to decide do not overlap. The sender waits for each call, so decide must
// not use a connection or wait for one. Of the methods that cause faults, it may
// call only Cut and Impair.
func (f *Fabric) Filter(decide func(Packet) Verdict) {
	if decide == nil {
		f.filter.Store(nil)
	} else {
		f.filter.Store(&filter{decide: decide})
	}
}

func (x *filter) run(p Packet) Verdict {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.decide(p)
}
