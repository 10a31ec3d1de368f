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
	managerLID = 1
	maxLID     = 0xbfff
	// packetLifetime is OpenSM's default.
	packetLifetime = 18
)

// newLIDs returns the first of n LIDs, aligned to n, that were never used.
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

func (f *Fabric) owner(lid uint16) *Port { return f.byLID[lid-f.pathBits(lid)] }

// subnet is the fabric as its subnet administrator sees it.
type subnet struct{ f *Fabric }

func (s subnet) Ports() (ports []responder.Port) {
	s.f.mu.Lock()
	defer s.f.mu.Unlock()
	end := func(n Node) responder.Port {
		if p, ok := n.(*Port); ok {
			return responder.Port{NodeGUID: p.device.guid, Name: p.device.String(), LID: p.lid, LMC: uint8(s.f.cfg.LMC), GID: p.gid}
		}
		sw := n.(*Switch)
		return responder.Port{NodeGUID: sw.guid, Name: sw.name, LID: sw.lid, Switch: true}
	}
	for _, l := range s.f.links {
		for i := 0; i < len(l.ways) && l.routed; i++ {
			d := &l.ways[i]
			p := end(d.from)
			p.Number, p.Rate, p.MTU, p.PeerLID, p.PeerNumber = uint8(d.out), l.rate, l.mtu, end(d.to).LID, uint8(d.in)
			ports = append(ports, p)
		}
	}
	return ports
}

func (s subnet) OutPort(switchLID, dlid uint16) uint8 {
	s.f.mu.Lock()
	defer s.f.mu.Unlock()
	dst := s.f.owner(dlid)
	for _, sw := range s.f.switches {
		if dst != nil && sw.lid == switchLID {
			if d, _ := sw.next(dst, int(dlid)); d != nil {
				return uint8(d.out)
			}
		}
	}
	return samad.NoPort
}

func (s subnet) Policy(_ uint64, qosClass uint16) responder.Policy {
	return responder.Policy{ServiceLevel: s.f.cfg.ServiceLevels[qosClass], PacketLifetime: packetLifetime}
}

func (f *Fabric) trap(n samad.Notice) { f.tell(func() { f.admin.Trap(n) }) }

// administrator returns the port's client of the subnet administrator, which is
// started on first use.
func (p *Port) administrator() (*sa.Client, error) {
	p.f.mu.Lock()
	defer p.f.mu.Unlock()
	if p.f.closed {
		return nil, net.ErrClosed
	}
	if p.client == nil {
		p.answers = sa.NewQueue(p.toAdmin)
		p.client = sa.New(p.answers)
		p.client.Watch(func(c verbs.Change) { read(p.f, &p.device.host.stack).notify(c) })
	}
	return p.client, nil
}

// resetClient is for when the port may have missed traps.
func (p *Port) resetClient() {
	if p.client != nil {
		p.f.tell(p.client.Reset)
	}
}

// The administrator is at every switch: a datagram to or from it needs only the
// port's own link, and meets none of its Faults. Once the fabric is closed it
// does not even need that, so that clients can unsubscribe without delay.
func (p *Port) toAdmin(b []byte) error {
	f := p.f
	f.mu.Lock()
	lid, lost := p.lid, p.link.ways[0].blocked() && !f.closed
	f.recordMAD(softib.Route{LocalLID: lid, RemoteLID: managerLID}, b)
	f.mu.Unlock()
	if !lost {
		f.admin.Handle(lid, b)
	}
	return nil
}

func (f *Fabric) fromAdmin(to uint16, b []byte) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.recordMAD(softib.Route{LocalLID: managerLID, RemoteLID: to}, b)
	if p := f.owner(to); p != nil && p.answers != nil && (f.closed || !p.link.ways[1].blocked()) {
		p.answers.Deliver(b)
	}
}
