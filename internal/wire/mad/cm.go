package mad

import (
	"fmt"
	"net/netip"
)

const cmVersion = 2

// The attribute IDs of the connection manager's messages.
const (
	AttrREQ = 0x10 + iota
	AttrMRA
	AttrREJ
	AttrREP
	AttrRTU
	AttrDREQ
	AttrDREP
	AttrSIDRReq
	AttrSIDRRep
)

// A Message is one of the connection manager's messages. In each, "local" means
// its sender, and timeouts are exponents t that stand for 4.096 µs × 2^t.
// Reserved bits are sent as zeros and ignored on receipt, and so are those that
// Linux uses for enhanced connection establishment.
type Message interface {
	attribute() uint16
	layout(*cursor)
}

// Encode returns the datagram that carries m in the transaction tid. Fields are
// truncated to their width on the wire.
func Encode(tid uint64, m Message) []byte {
	b := make([]byte, Size)
	Header{
		BaseVersion: BaseVersion, Class: ClassCM, ClassVersion: cmVersion, Method: MethodSend,
		TID: tid, Attribute: m.attribute(),
	}.Put(b)
	m.layout(&cursor{buf: b[HeaderSize:], write: true})
	return b
}

// Decode decodes a datagram of the connection manager. It keeps no part of b.
func Decode(b []byte) (tid uint64, m Message, err error) {
	h, err := ParseHeader(b)
	if err != nil || len(b) != Size {
		return 0, nil, fmt.Errorf("%w: %d bytes", ErrMalformed, len(b))
	}
	if h.BaseVersion != BaseVersion || h.Class != ClassCM || h.ClassVersion != cmVersion || h.Method != MethodSend {
		return 0, nil, fmt.Errorf("%w: version %d, class %#x of version %d, method %#x",
			ErrMalformed, h.BaseVersion, h.Class, h.ClassVersion, h.Method)
	}
	switch h.Attribute {
	case AttrREQ:
		m = new(REQ)
	case AttrMRA:
		m = new(MRA)
	case AttrREJ:
		m = new(REJ)
	case AttrREP:
		m = new(REP)
	case AttrRTU:
		m = new(RTU)
	case AttrDREQ:
		m = new(DREQ)
	case AttrDREP:
		m = new(DREP)
	case AttrSIDRReq:
		m = new(SIDRReq)
	case AttrSIDRRep:
		m = new(SIDRRep)
	default:
		return 0, nil, fmt.Errorf("%w: attribute %#x", ErrMalformed, h.Attribute)
	}
	m.layout(&cursor{buf: b[HeaderSize:]})
	return h.TID, m, nil
}

func (*REQ) attribute() uint16     { return AttrREQ }
func (*MRA) attribute() uint16     { return AttrMRA }
func (*REJ) attribute() uint16     { return AttrREJ }
func (*REP) attribute() uint16     { return AttrREP }
func (*RTU) attribute() uint16     { return AttrRTU }
func (*DREQ) attribute() uint16    { return AttrDREQ }
func (*DREP) attribute() uint16    { return AttrDREP }
func (*SIDRReq) attribute() uint16 { return AttrSIDRReq }
func (*SIDRRep) attribute() uint16 { return AttrSIDRRep }

// TransportRC is the transport service type of a reliable connection.
const TransportRC = 0

// A REQ (request) asks for a connection.
type REQ struct {
	LocalID   uint32
	Service   ServiceID
	GUID      uint64
	QKey, QPN uint32
	// ResponderResources is how many RDMA Reads the sender serves at once, and
	// InitiatorDepth how many it would like to have in flight.
	ResponderResources, InitiatorDepth uint8
	// LocalEECN, RemoteEECN and RDCExists are for reliable datagrams.
	LocalEECN, RemoteEECN uint32
	RDCExists             bool
	// RemoteTimeout is how long the sender waits for an answer, and
	// LocalTimeout how long it takes to give one.
	RemoteTimeout, LocalTimeout  uint8
	MaxRetries                   uint8
	Transport, ExtendedTransport uint8
	FlowControl, SRQ             bool
	// PSN is the first packet sequence number that the sender expects to receive.
	PSN uint32
	// Retries and RNRRetries are for the receiver's queue pair.
	Retries, RNRRetries uint8
	PKey                uint16
	MTU                 MTU
	Primary, Alternate  Path
	Data                [92]byte
}

func (m *REQ) layout(c *cursor) {
	field(c, &m.LocalID, 32)
	c.skip(32)
	field(c, &m.Service, 64)
	field(c, &m.GUID, 64)
	c.skip(32)
	field(c, &m.QKey, 32)
	field(c, &m.QPN, 24)
	field(c, &m.ResponderResources, 8)
	field(c, &m.LocalEECN, 24)
	field(c, &m.InitiatorDepth, 8)
	field(c, &m.RemoteEECN, 24)
	field(c, &m.RemoteTimeout, 5)
	field(c, &m.Transport, 2)
	c.flag(&m.FlowControl)
	field(c, &m.PSN, 24)
	field(c, &m.LocalTimeout, 5)
	field(c, &m.Retries, 3)
	field(c, &m.PKey, 16)
	field(c, &m.MTU, 4)
	c.flag(&m.RDCExists)
	field(c, &m.RNRRetries, 3)
	field(c, &m.MaxRetries, 4)
	c.flag(&m.SRQ)
	field(c, &m.ExtendedTransport, 3)
	m.Primary.layout(c)
	m.Alternate.layout(c)
	c.bytes(m.Data[:])
}

// PermissiveLID is used in a Path in place of a LID that the sender does not know.
const PermissiveLID = 0xffff

// A Path describes the route that a REQ's connection is to use.
type Path struct {
	LocalLID, RemoteLID uint16
	// On RoCE the GIDs are IP addresses; IPv4 ones are unmapped here.
	LocalGID, RemoteGID                        netip.Addr
	FlowLabel                                  uint32
	Rate, TrafficClass, HopLimit, ServiceLevel uint8
	SubnetLocal                                bool
	// AckTimeout is for the receiver's queue pair.
	AckTimeout uint8
}

func (p *Path) layout(c *cursor) {
	field(c, &p.LocalLID, 16)
	field(c, &p.RemoteLID, 16)
	c.gid(&p.LocalGID)
	c.gid(&p.RemoteGID)
	field(c, &p.FlowLabel, 20)
	c.skip(6)
	field(c, &p.Rate, 6)
	field(c, &p.TrafficClass, 8)
	field(c, &p.HopLimit, 8)
	field(c, &p.ServiceLevel, 4)
	c.flag(&p.SubnetLocal)
	c.skip(3)
	field(c, &p.AckTimeout, 5)
	c.skip(3)
}

// IDs are the communication IDs by which the two ends identify a connection. An ID
// that is not known yet is zero.
type IDs struct{ LocalID, RemoteID uint32 }

func (i *IDs) layout(c *cursor) {
	field(c, &i.LocalID, 32)
	field(c, &i.RemoteID, 32)
}

// A Subject says which message an MRA or a REJ answers.
type Subject uint8

// The subjects.
const (
	AboutREQ Subject = iota
	AboutREP
	AboutOther
)

// An MRA (message receipt acknowledgement) asks for more time to answer.
type MRA struct {
	IDs
	About          Subject
	ServiceTimeout uint8
	Data           [222]byte
}

func (m *MRA) layout(c *cursor) {
	m.IDs.layout(c)
	field(c, &m.About, 2)
	c.skip(6)
	field(c, &m.ServiceTimeout, 5)
	c.skip(3)
	c.bytes(m.Data[:])
}

// The reasons for a REJ that are in use.
const (
	RejectTimeout     = 4 // Info has the sender's GUID
	RejectNoListener  = 8
	RejectTransport   = 9
	RejectStale       = 10
	RejectGID         = 12
	RejectMTU         = 26 // Info has the largest MTU that the sender supports
	RejectApplication = 28
)

// A REJ (reject) refuses or abandons a connection.
type REJ struct {
	IDs
	About  Subject
	Reason uint16
	// InfoLen is the length of the data in Info. A peer may send more than len(Info).
	InfoLen uint8
	Info    [72]byte
	Data    [148]byte
}

func (m *REJ) layout(c *cursor) {
	m.IDs.layout(c)
	field(c, &m.About, 2)
	c.skip(6)
	field(c, &m.InfoLen, 7)
	c.skip(1)
	field(c, &m.Reason, 16)
	c.bytes(m.Info[:])
	c.bytes(m.Data[:])
}

// A REP (reply) accepts a connection. Its fields mean what they do in a REQ.
type REP struct {
	IDs
	QKey, QPN, EECN, PSN               uint32
	ResponderResources, InitiatorDepth uint8
	// AckDelay is the longest that the sender takes to acknowledge a packet.
	AckDelay uint8
	// Failover is zero if the alternate path is accepted.
	Failover         uint8
	FlowControl, SRQ bool
	RNRRetries       uint8
	GUID             uint64
	Data             [196]byte
}

func (m *REP) layout(c *cursor) {
	m.IDs.layout(c)
	field(c, &m.QKey, 32)
	field(c, &m.QPN, 24)
	c.skip(8)
	field(c, &m.EECN, 24)
	c.skip(8)
	field(c, &m.PSN, 24)
	c.skip(8)
	field(c, &m.ResponderResources, 8)
	field(c, &m.InitiatorDepth, 8)
	field(c, &m.AckDelay, 5)
	field(c, &m.Failover, 2)
	c.flag(&m.FlowControl)
	field(c, &m.RNRRetries, 3)
	c.flag(&m.SRQ)
	c.skip(4)
	field(c, &m.GUID, 64)
	c.bytes(m.Data[:])
}

// An RTU (ready to use) answers a REP, and completes the handshake.
type RTU struct {
	IDs
	Data [224]byte
}

func (m *RTU) layout(c *cursor) {
	m.IDs.layout(c)
	c.bytes(m.Data[:])
}

// A DREQ (disconnect request) ends a connection.
type DREQ struct {
	IDs
	RemoteQPN uint32
	Data      [220]byte
}

func (m *DREQ) layout(c *cursor) {
	m.IDs.layout(c)
	field(c, &m.RemoteQPN, 24)
	c.skip(8)
	c.bytes(m.Data[:])
}

// A DREP (disconnect reply) answers a DREQ.
type DREP struct {
	IDs
	Data [224]byte
}

func (m *DREP) layout(c *cursor) {
	m.IDs.layout(c)
	c.bytes(m.Data[:])
}

// A SIDRReq (service ID resolution request) asks which datagram queue pair serves a
// service ID.
type SIDRReq struct {
	RequestID uint32
	PKey      uint16
	Service   ServiceID
	Data      [216]byte
}

func (m *SIDRReq) layout(c *cursor) {
	field(c, &m.RequestID, 32)
	field(c, &m.PKey, 16)
	c.skip(16)
	field(c, &m.Service, 64)
	c.bytes(m.Data[:])
}

// The statuses of a SIDRRep that are in use.
const (
	SIDRSuccess = iota
	SIDRNoListener
	SIDRRejected
)

// A SIDRRep answers a SIDRReq.
type SIDRRep struct {
	RequestID uint32
	Status    uint8
	QPN, QKey uint32
	Service   ServiceID
	InfoLen   uint8
	Info      [72]byte
	Data      [136]byte
}

func (m *SIDRRep) layout(c *cursor) {
	field(c, &m.RequestID, 32)
	field(c, &m.Status, 8)
	field(c, &m.InfoLen, 8)
	c.skip(16)
	field(c, &m.QPN, 24)
	c.skip(8)
	field(c, &m.Service, 64)
	field(c, &m.QKey, 32)
	c.bytes(m.Info[:])
	c.bytes(m.Data[:])
}
