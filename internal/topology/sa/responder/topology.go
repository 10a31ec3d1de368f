package responder

import (
	"net/netip"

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
	// LID is the first of a host port's 2^LMC LIDs, or the switch's only one.
	LID uint16
	LMC uint8
	// GID is set only for a host's port.
	GID netip.Addr
	// Rate is the cable's speed. Records round it down to a speed that InfiniBand has,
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
	// MTU and Rate limit those of the path, unless they are zero.
	MTU  int
	Rate qos.Rate
}

const (
	minRate             = 2500 * qos.Mbps
	defaultPartitionKey = 0xffff
	maxHops             = 64
)

type portID struct {
	lid    uint16
	number uint8
}

// A snapshot is a Topology at one moment.
type snapshot struct {
	Topology
	ports []Port
	byID  map[portID]*Port
}

func newSnapshot(t Topology) snapshot {
	s := snapshot{Topology: t, ports: t.Ports()}
	s.byID = make(map[portID]*Port, len(s.ports))
	for i := range s.ports {
		s.byID[portID{s.ports[i].LID, s.ports[i].Number}] = &s.ports[i]
	}
	return s
}

func (p *Port) hasLID(lid uint16) bool { return lid >= p.LID && int(lid-p.LID) < 1<<p.LMC }

func (s snapshot) host(gid netip.Addr) *Port {
	for i := range s.ports {
		if !s.ports[i].Switch && s.ports[i].GID == gid {
			return &s.ports[i]
		}
	}
	return nil
}

// traceRoute returns the least rate and MTU on the way from src to dst's LID dlid,
// and whether the route arrives there.
func (s snapshot) traceRoute(src, dst *Port, dlid uint16) (rate qos.Rate, mtu int, ok bool) {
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
