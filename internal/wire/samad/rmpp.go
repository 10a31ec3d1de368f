package samad

// RMPP is the header of the reliable multi-packet protocol, which carries the
// responses that may not fit in one MAD.
type RMPP struct {
	Type   RMPPType
	Flags  RMPPFlags
	Status uint8
	// Segment counts from 1. In an ACK, it is the last segment that arrived in order.
	Segment uint32
	// Extent is the payload length of the whole transfer in the first segment, and the
	// segment's own payload length in the last. In an ACK, it is the number of the last
	// segment that may be sent.
	Extent uint32
}

// An RMPPType is a kind of RMPP packet.
type RMPPType uint8

// The kinds of RMPP packet.
const (
	RMPPData RMPPType = iota + 1
	RMPPAck
	RMPPStop
	RMPPAbort
)

// RMPPFlags place a packet in its transfer.
type RMPPFlags uint8

// The flags. Without Active, the RMPP header means nothing.
const (
	Active RMPPFlags = 1 << iota
	First
	Last
)

const (
	rmppVersion    = 1
	noResponseTime = 0x1f
	rmppNoRoom     = 1
	// The SA header counts towards the payload length, in every segment.
	saHeaderLen = 20
)

// Segments returns how many packets carry m.
func (m Message) Segments() int { return max(1, (len(m.Data)+DataLen-1)/DataLen) }

// Segment returns packet n of m, from 1 to m.Segments().
func (m Message) Segment(n int) Message {
	count := m.Segments()
	s := m
	s.Data = m.Data[(n-1)*DataLen : min(n*DataLen, len(m.Data))]
	s.RMPP = RMPP{Type: RMPPData, Flags: Active, Segment: uint32(n)}
	if n == 1 {
		s.RMPP.Flags |= First
		s.RMPP.Extent = uint32(count*saHeaderLen + len(m.Data))
	}
	if n == count {
		s.RMPP.Flags |= Last
		s.RMPP.Extent = uint32(saHeaderLen + len(s.Data))
	}
	return s
}

// Payload returns a segment's data, without the padding at the end of the last segment.
func (m Message) Payload() []byte {
	n := int64(m.RMPP.Extent) - saHeaderLen
	if m.RMPP.Flags&Last != 0 && n >= 0 && n < int64(len(m.Data)) {
		return m.Data[:n]
	}
	return m.Data
}

// Ack returns the packet that acknowledges m's segments up to segment, and lets the
// sender continue up to windowLast.
func (m Message) Ack(segment, windowLast uint32) Message {
	return m.control(RMPP{Type: RMPPAck, Flags: Active, Segment: segment, Extent: windowLast})
}

// Stop returns the packet that tells m's sender that there is no room for more.
func (m Message) Stop() Message {
	return m.control(RMPP{Type: RMPPStop, Flags: Active, Status: rmppNoRoom})
}

// control returns a packet with header h and no data, to send back to m's sender.
func (m Message) control(h RMPP) Message {
	m.Method ^= responseBit
	m.RMPP, m.Data = h, nil
	return m
}
