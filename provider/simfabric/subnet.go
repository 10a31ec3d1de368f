package simfabric

import (
	"net"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
	"github.com/rdmaconn/rdmaconn/internal/topology/sa"
	"github.com/rdmaconn/rdmaconn/internal/topology/sa/responder"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
)

const (
	// managerLID is the address of the subnet administrator.
	managerLID = 1
	// maxLID is the last unicast LID.
	maxLID = 0xbfff
	// packetLifetime is the exponent, for qos.Timeout, that the subnet
	// administrator reports for every path. It is the default of OpenSM, the usual
	// subnet manager.
	packetLifetime = 18
)

// newLIDs allocates n consecutive LIDs that have never been used, and returns the
// first, which is a multiple of n. On Ethernet it returns 0.
func (f *Fabric) newLIDs(n int) uint16 {
	if f.cfg.Kind != InfiniBand {
		return 0
	}
	first := (f.nextLID + n - 1) / n * n
	check(first+n-1 <= maxLID, "the subnet has used up its %d LIDs", maxLID)
	f.nextLID = first + n
	return uint16(first)
}

func (p *Port) assignLIDs() {
	p.lid = p.f.newLIDs(1 << p.f.cfg.LMC)
	p.f.byLID[p.lid] = p
}

// pathBits returns the part of a LID that tells one port's LIDs apart.
func (f *Fabric) pathBits(lid uint16) uint16 { return lid & (1<<f.cfg.LMC - 1) }

// portWithLID returns the port that has lid among its LIDs, or nil.
func (f *Fabric) portWithLID(lid uint16) *Port { return f.byLID[lid-f.pathBits(lid)] }

// subnet describes the fabric to its subnet administrator, the responder. Its
// exported methods take the lock.
type subnet struct{ f *Fabric }

func (s subnet) Ports() (ports []responder.Port) {
	s.f.mu.Lock()
	defer s.f.mu.Unlock()
	for _, l := range s.f.links {
		if !l.routed {
			continue
		}
		for i := range l.directions {
			d := &l.directions[i]
			p := s.describeNode(d.from)
			p.Number = uint8(d.outPort)
			p.Rate = l.rate
			p.MTU = l.mtu
			p.PeerLID = s.describeNode(d.to).LID
			p.PeerNumber = uint8(d.inPort)
			ports = append(ports, p)
		}
	}
	return ports
}

// describeNode returns the fields of a responder.Port that do not depend on the link.
func (s subnet) describeNode(n Node) responder.Port {
	if p, ok := n.(*Port); ok {
		return responder.Port{
			NodeGUID: p.device.guid, Name: p.device.String(),
			LID: p.lid, LMC: uint8(s.f.cfg.LMC), GID: p.gid,
		}
	}
	sw := n.(*Switch)
	return responder.Port{NodeGUID: sw.guid, Name: sw.name, LID: sw.lid, Switch: true}
}

func (s subnet) OutPort(switchLID, dlid uint16) uint8 {
	s.f.mu.Lock()
	defer s.f.mu.Unlock()
	dst := s.f.portWithLID(dlid)
	for _, sw := range s.f.switches {
		if dst != nil && sw.lid == switchLID {
			if d, _ := sw.nextHop(dst, int(dlid)); d != nil {
				return uint8(d.outPort)
			}
		}
	}
	return samad.NoPort
}

func (s subnet) Policy(_ uint64, qosClass uint16) responder.Policy {
	return responder.Policy{ServiceLevel: s.f.cfg.ServiceLevels[qosClass], PacketLifetime: packetLifetime}
}

// queueTrap has the subnet administrator send a trap once the lock is released.
func (f *Fabric) queueTrap(n samad.Notice) { f.afterUnlock(func() { f.administrator.Trap(n) }) }

// startSAClient returns the port's client of the subnet administrator, and starts
// it if this is its first use. It takes the lock.
func (p *Port) startSAClient() (*sa.Client, error) {
	p.f.mu.Lock()
	defer p.f.mu.Unlock()
	if p.f.closed {
		return nil, net.ErrClosed
	}
	if p.saClient == nil {
		p.saQueue = sa.NewQueue(p.sendToSA)
		p.saClient = sa.New(p.saQueue)
		p.saClient.Watch(func(c verbs.Change) { readLocked(p.f, &p.device.host.stack).notify(c) })
	}
	return p.saClient, nil
}

// resetSAClient resets the port's client once the lock is released. It is called
// when the port may have missed traps, so that what the client cached may be
// wrong.
func (p *Port) resetSAClient() {
	if p.saClient != nil {
		p.f.afterUnlock(p.saClient.Reset)
	}
}

// sendToSA passes a management datagram to the subnet administrator. It takes the
// lock.
//
// The administrator is simulated as being at every switch. A datagram to or from
// it therefore needs only the port's own link, and that link's Faults do not
// apply. Once the fabric is closed it does not need the link either, so that
// clients can unsubscribe without delay.
func (p *Port) sendToSA(b []byte) error {
	f := p.f
	f.mu.Lock()
	lid := p.lid
	lost := p.link.directions[0].blocked() && !f.closed
	f.recordMAD(softib.Route{LocalLID: lid, RemoteLID: managerLID}, b)
	f.mu.Unlock()
	if !lost {
		f.administrator.Handle(lid, b)
	}
	return nil
}

// deliverFromSA is the reverse of sendToSA. It takes the lock.
func (f *Fabric) deliverFromSA(to uint16, b []byte) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.recordMAD(softib.Route{LocalLID: managerLID, RemoteLID: to}, b)
	p := f.portWithLID(to)
	if p == nil || p.saQueue == nil {
		return
	}
	if f.closed || !p.link.directions[1].blocked() {
		p.saQueue.Deliver(b)
	}
}
