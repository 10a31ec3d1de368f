package sa

import (
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/rdmaconn/rdmaconn/internal/topology/sa/responder"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/samad"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A subnet is a simulated fat tree with two spines, and a client on host 0. A
// packet for an even LID takes spine 0 if it can, and one for an odd LID spine 1.
// The link from the last leaf to spine 1 is slower than the others.
type subnet struct {
	*responder.Responder
	queue                *Queue
	leaves, hostsPerLeaf int
	lmc                  uint8

	mu  sync.Mutex
	cut map[port]bool
	// If set, edit changes the ports, and outPort overrides the forwarding tables.
	edit    func([]responder.Port)
	outPort func(lid, dlid uint16) (uint8, bool)
	// toSA and fromSA see each message, and drop it by returning false.
	toSA, fromSA func(*samad.Message) bool
	sent         []samad.Message
	sentAt       []time.Time
	bytesFromSA  int
}

const firstHostLID = 1024

func spineLID(i int) uint16 { return uint16(1 + i) }
func leafLID(i int) uint16  { return uint16(3 + i) }

func hostGID(i int) netip.Addr {
	return netip.AddrFrom16([16]byte{0: 0xfe, 1: 0x80, 13: 1, 14: byte(i >> 8), 15: byte(i)})
}

func (s *subnet) hostLID(i int) uint16 { return uint16(firstHostLID + i<<s.lmc) }

func newSubnet(leaves, hostsPerLeaf int, lmc uint8) *subnet {
	s := &subnet{leaves: leaves, hostsPerLeaf: hostsPerLeaf, lmc: lmc, cut: map[port]bool{}}
	s.queue = NewQueue(func(b []byte) error {
		m, _ := samad.Parse(b)
		s.mu.Lock()
		if m.RMPP.Flags == 0 {
			s.sent = append(s.sent, m)
			s.sentAt = append(s.sentAt, time.Now())
		}
		toSA := s.toSA
		s.mu.Unlock()
		if toSA == nil || toSA(&m) {
			s.Handle(firstHostLID, m.Marshal())
		}
		return nil
	})
	s.Responder = responder.New(s, func(_ uint16, b []byte) {
		m, _ := samad.Parse(b)
		s.mu.Lock()
		s.bytesFromSA += len(b)
		fromSA := s.fromSA
		s.mu.Unlock()
		if fromSA == nil || fromSA(&m) {
			s.deliver(m)
		}
	})
	return s
}

// deliver passes m on at its own length, as libibumad does.
func (s *subnet) deliver(m samad.Message) {
	s.queue.Deliver(m.Marshal()[:samad.HeaderLen+len(m.Data)])
}

// set calls change with s.mu held.
func (s *subnet) set(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
}

func (s *subnet) requests() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.sent)
}

func (s *subnet) Ports() (ports []responder.Port) {
	s.mu.Lock()
	defer s.mu.Unlock()
	cable := func(a, b responder.Port, rate qos.Rate) {
		if s.cut[port{a.LID, a.Number}] {
			return
		}
		a.PeerLID, a.PeerNumber, a.Rate, a.MTU = b.LID, b.Number, rate, 4096
		b.PeerLID, b.PeerNumber, b.Rate, b.MTU = a.LID, a.Number, rate, 4096
		ports = append(ports, a, b)
	}
	sw := func(kind string, i int, lid uint16, number int) responder.Port {
		return responder.Port{NodeGUID: uint64(lid), Name: fmt.Sprint(kind, i), Switch: true, LID: lid, Number: uint8(number)}
	}
	for leaf := range s.leaves {
		for spine := range 2 {
			rate := 100 * qos.Gbps
			if leaf == s.leaves-1 && spine == 1 {
				rate = 25 * qos.Gbps
			}
			cable(sw("leaf", leaf, leafLID(leaf), 1+spine), sw("spine", spine, spineLID(spine), 1+leaf), rate)
		}
		for n := range s.hostsPerLeaf {
			i := leaf*s.hostsPerLeaf + n
			host := responder.Port{NodeGUID: 0x10000 + uint64(i), Number: 1, LID: s.hostLID(i), LMC: s.lmc, GID: hostGID(i)}
			cable(host, sw("leaf", leaf, leafLID(leaf), 3+n), 100*qos.Gbps)
		}
	}
	if s.edit != nil {
		s.edit(ports)
	}
	return ports
}

func (s *subnet) OutPort(lid, dlid uint16) uint8 {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.outPort != nil {
		if out, ok := s.outPort(lid, dlid); ok {
			return out
		}
	}
	if dlid < firstHostLID {
		return samad.NoPort
	}
	host := int(dlid-firstHostLID) >> s.lmc
	leaf, out := host/s.hostsPerLeaf, uint8(1+dlid%2)
	switch {
	case lid < leafLID(0):
		return uint8(1 + leaf)
	case lid == leafLID(leaf):
		return uint8(3 + host%s.hostsPerLeaf)
	case s.cut[port{lid, out}] || s.cut[port{leafLID(leaf), out}]:
		return 3 - out
	}
	return out
}

func (s *subnet) Policy(serviceID uint64, qosClass uint16) responder.Policy {
	if serviceID == ServiceID(7003) {
		return responder.Policy{ServiceLevel: 9, MTU: 512, Rate: 10 * qos.Gbps}
	}
	return responder.Policy{ServiceLevel: uint8(qosClass), PacketLifetime: 18}
}

// connect returns a client that has subscribed, with the record of requests cleared.
func (s *subnet) connect(t *testing.T) *Client {
	c := New(s.queue)
	t.Cleanup(func() { require.NoError(t, c.Close()) })
	synctest.Wait()
	s.set(func() { s.sent, s.sentAt = nil, nil })
	return c
}

// simulate runs test in virtual time, on three leaves with two hosts each.
func simulate(t *testing.T, lmc uint8, test func(t *testing.T, s *subnet, c *Client)) {
	synctest.Test(t, func(t *testing.T) {
		s := newSubnet(3, 2, lmc)
		test(t, s, s.connect(t))
	})
}

// far is a host behind the slow link.
const far = 5

var base = provider.Path{Interface: "ib0", Local: netip.MustParseAddr("10.0.0.1"), Remote: netip.MustParseAddrPort("10.0.0.2:7471")}

// to returns the query from host 0 to host.
func to(host int) Query { return Query{Source: hostGID(0), Destination: hostGID(host)} }

func mustList(t *testing.T, c *Client, q Query) []provider.Path {
	t.Helper()
	paths, err := c.Paths(t.Context(), base, q)
	require.NoError(t, err)
	return paths
}

// watch returns a function that gives the changes since it was last called.
func watch(t *testing.T, c *Client) func() []verbs.Change {
	var mu sync.Mutex
	var changes []verbs.Change
	t.Cleanup(c.Watch(func(change verbs.Change) {
		mu.Lock()
		defer mu.Unlock()
		changes = append(changes, change)
	}))
	return func() []verbs.Change {
		synctest.Wait()
		mu.Lock()
		defer mu.Unlock()
		seen := slices.Clone(changes)
		changes = nil
		return seen
	}
}

func dropAll(*samad.Message) bool { return false }

// delayAnswers delays each answer by d.
func (s *subnet) delayAnswers(d time.Duration) {
	s.set(func() {
		s.fromSA = func(m *samad.Message) bool {
			answer := *m
			time.AfterFunc(d, func() { s.deliver(answer) })
			return false
		}
	})
}

func (s *subnet) sendTimes(a samad.Attribute) (times []time.Time) {
	s.set(func() {
		for i, m := range s.sent {
			if m.Attribute == a {
				times = append(times, s.sentAt[i])
			}
		}
	})
	return times
}

// requireAll checks that paths has every pair of LIDs once, each with its routes.
func requireAll(t *testing.T, s *subnet, paths []provider.Path) {
	t.Helper()
	pairs := map[[2]uint16]bool{}
	for _, p := range paths {
		ib := p.InfiniBand
		pairs[[2]uint16{ib.SourceLID, ib.DestinationLID}] = true
		require.Empty(t, p.Notes)
		require.Equal(t, fmt.Sprint("spine", ib.DestinationLID%2), ib.Forward[1].Name)
		require.Equal(t, fmt.Sprint("spine", ib.SourceLID%2), ib.Return[1].Name)
	}
	require.Len(t, pairs, len(paths))
	require.Equal(t, 1<<(2*s.lmc), len(paths))
}

// reassemble makes the subnet reassemble each table itself, as the kernel does. It
// lets finish change the table before the client gets it.
func (s *subnet) reassemble(finish func(*samad.Message)) {
	var mu sync.Mutex
	tables := map[uint64]samad.Message{}
	s.fromSA = func(m *samad.Message) bool {
		if m.RMPP.Flags == 0 {
			return true
		}
		mu.Lock()
		table := tables[m.TID]
		if m.RMPP.Flags&samad.First != 0 {
			table = *m
			table.Data = nil
		}
		table.Data = append(table.Data, m.Payload()...)
		tables[m.TID] = table
		mu.Unlock()
		if m.RMPP.Flags&samad.Last == 0 {
			s.Handle(firstHostLID, m.Ack(m.RMPP.Segment, m.RMPP.Segment+1).Marshal())
			return false
		}
		*m = table
		finish(m)
		return true
	}
}

// likeIbsim cuts a table to one packet, whose end is garbage.
func likeIbsim(m *samad.Message) {
	m.RMPP = samad.RMPP{Flags: samad.Active}
	m.Data = m.Data[:min(len(m.Data), samad.DataLen)]
	for i := ibsimValidLen; i < len(m.Data); i++ {
		m.Data[i] = 3
	}
}

var pathChanged = verbs.Change{Kind: verbs.PathChanged}

// settleTime is longer than all of settleSteps together.
const settleTime = 25 * time.Second

// check calls Check, and fails the test if that sends a request.
func check(t *testing.T, s *subnet, c *Client, p provider.Path) error {
	t.Helper()
	synctest.Wait()
	before := s.requests()
	err := c.Check(p)
	synctest.Wait()
	require.Equal(t, before, s.requests())
	return err
}
