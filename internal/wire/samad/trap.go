package samad

import "net/netip"

// A Trap is a kind of event that the SA reports to its subscribers.
type Trap uint16

// The traps that affect paths.
const (
	TrapPortUp    Trap = 64  // a GID came into service
	TrapPortDown  Trap = 65  // a GID went out of service
	TrapRepath    Trap = 69  // the subnet manager changed paths
	TrapLinkState Trap = 128 // a link of a switch went up or down
	// AnyTrap subscribes to all of them.
	AnyTrap Trap = 0xffff
)

// InformInfo begins or ends a subscription to a generic trap from any source.
type InformInfo struct {
	Trap      Trap
	Subscribe bool
}

// Attribute implements [Record].
func (InformInfo) Attribute() Attribute { return AttrInformInfo }

func (InformInfo) size() int { return 36 }

func (r InformInfo) put(b []byte) {
	const (
		anyLID      = 0xffff
		anyType     = 0xffff
		anyProducer = 0xffffff
		// To end a subscription, these two must be the same as when it began.
		queuePair    = 1
		responseTime = 18
	)
	be.PutUint16(b[16:], anyLID)
	b[22] = 1 // a generic trap, and not a vendor's
	b[23] = bit(r.Subscribe)
	be.PutUint16(b[24:], anyType)
	be.PutUint16(b[26:], uint16(r.Trap))
	be.PutUint32(b[28:], queuePair<<8|responseTime)
	be.PutUint32(b[32:], anyProducer)
}

func (InformInfo) decode(b []byte) InformInfo {
	return InformInfo{Trap: Trap(be.Uint16(b[26:])), Subscribe: b[23] != 0}
}

// A Notice is the event in a Report.
type Notice struct {
	// Trap is zero in a vendor's own notice.
	Trap Trap
	// GID is the port that a TrapPortUp or TrapPortDown is about.
	GID netip.Addr
	// LID is the switch that a TrapLinkState is about.
	LID uint16
}

const genericNotice = 0x80

// Attribute implements [Record].
func (Notice) Attribute() Attribute { return AttrNotice }

func (Notice) size() int { return 80 }

func (r Notice) put(b []byte) {
	const (
		// The types of notice.
		urgent           = 1
		subnetManagement = 3
		// The type of producer that the subnet manager is.
		classManager = 4
	)
	b[0], b[3] = genericNotice|subnetManagement, classManager
	be.PutUint16(b[4:], uint16(r.Trap))
	switch r.Trap {
	case TrapPortUp, TrapPortDown:
		putGID(b[16:], r.GID)
	case TrapLinkState:
		b[0], b[3] = genericNotice|urgent, byte(Switch)
		be.PutUint16(b[6:], r.LID)
		be.PutUint16(b[10:], r.LID)
	}
}

func (Notice) decode(b []byte) Notice {
	if b[0]&genericNotice == 0 {
		return Notice{}
	}
	r := Notice{Trap: Trap(be.Uint16(b[4:]))}
	switch r.Trap {
	case TrapPortUp, TrapPortDown:
		r.GID = gid(b[16:])
	case TrapLinkState:
		r.LID = be.Uint16(b[10:])
	}
	return r
}
