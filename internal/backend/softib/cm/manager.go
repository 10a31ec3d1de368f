// Package cm is InfiniBand's connection manager, with the IP addressing that
// Linux's RDMA CM puts on top, for RoCE and InfiniBand ports.
//
// It is a state machine: it does no I/O, starts no goroutine and is told the
// time. Its owner serialises all calls that concern one [Manager], feeds it the
// datagrams that reach queue pair 1, and calls Advance at Deadline, which any
// call may have moved. Callbacks run inside those calls. Config.Send must not
// call back in; the others may.
package cm

import (
	"container/list"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
)

// The most private data that each message carries for the application.
const (
	MaxConnectData = len(mad.REQ{}.Data) - mad.IPHeaderSize
	MaxAcceptData  = len(mad.REP{}.Data)
	MaxRejectData  = len(mad.REJ{}.Data)
	MaxResolveData = len(mad.SIDRReq{}.Data) - mad.IPHeaderSize
	MaxAnswerData  = len(mad.SIDRRep{}.Data)
)

const (
	// timeWait is how long an ended connection is remembered, so that a late
	// message gets the answer that the first did. Linux repeats every 4.6 s.
	timeWait = 15 * time.Second
	// maxEnded bounds the connections that their owners are done with: those in
	// time-wait and, apart from them, those that await a DREP. The oldest go.
	maxEnded = 4096
	// insistInterval is what the repeats of an insistent DREQ slow down to.
	insistInterval = 250 * time.Millisecond
	// serviceTimeout is the exponent of the 69 s that an MRA of ours asks for,
	// and of the most that one of a peer's is granted.
	serviceTimeout = 24
	// backlogLife is how long a request stays in a backlog with no sign of its
	// sender, who may wait out an MRA before repeating it.
	backlogLife = 150 * time.Second

	defaultPKey   = 0xffff
	firstFreePort = 32768
	freePorts     = 65536 - firstFreePort
)

// A Route is how packets travel between this port and another, as this end sees
// it, whichever way they go.
type Route struct {
	// Local and Remote are the GIDs: on RoCE the IP addresses, IPv4 unmapped.
	// A datagram that arrives on InfiniBand need not have them.
	Local, Remote netip.Addr
	// LocalLID, RemoteLID and ServiceLevel are zero on RoCE.
	LocalLID, RemoteLID uint16
	ServiceLevel        uint8
	TrafficClass        uint8
	HopLimit            uint8
	FlowLabel           uint32
	// PKey is the partition key. Zero stands for the default partition.
	PKey uint16
}

func (r Route) pkey() uint16 {
	if r.PKey == 0 {
		return defaultPKey
	}
	return r.PKey
}

// Config configures a Manager.
type Config struct {
	// InfiniBand says that the port has LIDs. Otherwise it is a RoCE port.
	InfiniBand bool
	// GUID names the adapter to peers. Zero picks a random one.
	GUID uint64
	// Send sends a datagram to queue pair 1 at the far end of a route. It may
	// keep the bytes, but not change them.
	Send func(Route, []byte)
	// MTU returns the largest payload that works on a route. A request for more
	// is rejected with that figure. If it is nil, all are allowed.
	MTU func(Route) int
	// Rand is the source of identifiers. If it is nil, crypto/rand is.
	Rand func() uint64
}

// Stats count datagrams.
type Stats struct {
	Sent, Received int64
	// Retransmitted were sent again for want of an answer.
	Retransmitted int64
	// Duplicates repeated a message that had been acted on.
	Duplicates int64
	// Malformed could not be decoded, and Unsolicited fit no connection in its
	// present state. Overflowed were requests that found the backlog full.
	Malformed, Unsolicited, Overflowed int64
	// Stale showed that a peer had forgotten a connection.
	Stale int64
	// Resolutions were SIDR requests.
	Resolutions int64
}

// A Manager is the connection manager of one port.
type Manager struct {
	cfg   Config
	stats Stats

	conns     map[uint32]*Conn // by local ID
	requests  map[requestKey]*Conn
	byPeerQP  map[qpKey]*Conn
	sources   map[[2]netip.AddrPort]*Conn // dialed connections, by their two ends
	lookups   map[uint32]*Lookup
	listeners map[netip.AddrPort]*Listener
	services  map[netip.AddrPort]*Service

	timers           timetable
	closing, waiting list.List // of *Conn, oldest first
}

// A requestKey is how a requester names a connection before it knows our ID.
type requestKey struct {
	guid uint64
	id   uint32
}

// A qpKey names a peer's queue pair. It includes the GID so that one host
// cannot have another's connections declared stale.
type qpKey struct {
	gid  netip.Addr
	guid uint64
	qpn  uint32
}

// New returns a Manager with no listeners and no connections.
func New(cfg Config) *Manager {
	if cfg.Rand == nil {
		cfg.Rand = func() uint64 {
			var b [8]byte
			_, _ = rand.Read(b[:]) // It never fails.
			return binary.LittleEndian.Uint64(b[:])
		}
	}
	if cfg.GUID == 0 {
		cfg.GUID = cfg.Rand()
	}
	return &Manager{
		cfg:       cfg,
		conns:     map[uint32]*Conn{},
		requests:  map[requestKey]*Conn{},
		byPeerQP:  map[qpKey]*Conn{},
		sources:   map[[2]netip.AddrPort]*Conn{},
		lookups:   map[uint32]*Lookup{},
		listeners: map[netip.AddrPort]*Listener{},
		services:  map[netip.AddrPort]*Service{},
	}
}

// Stats returns the counters.
func (m *Manager) Stats() Stats { return m.stats }

// Closing returns the number of closed connections whose DREQ is still being
// repeated.
func (m *Manager) Closing() int { return m.closing.Len() }

// Deadline returns when Advance is next due, or the zero Time if it is not.
// Time-wait sets no deadline: it is cleared up in passing.
func (m *Manager) Deadline() time.Time {
	if m.timers.Len() == 0 {
		return time.Time{}
	}
	return m.timers.epoch.Add(m.timers.Next())
}

// Advance repeats the messages and ends the waits that are due.
func (m *Manager) Advance(now time.Time) {
	m.expire(now)
	for t := m.timers.due(now); t != nil; t = m.timers.due(now) {
		t.Owner(now)
	}
}

// Receive takes the payload of a datagram that reached queue pair 1 by the
// route from. It keeps no part of b.
func (m *Manager) Receive(now time.Time, from Route, b []byte) {
	m.stats.Received++
	m.expire(now)
	tid, msg, err := mad.Decode(b)
	if err != nil {
		m.stats.Malformed++
		return
	}
	expected := true
	switch msg := msg.(type) {
	case *mad.REQ:
		m.onREQ(now, from, tid, msg)
	case *mad.MRA:
		expected = m.onMRA(now, from, msg)
	case *mad.REJ:
		expected = m.onREJ(now, from, msg)
	case *mad.REP:
		expected = m.onREP(now, from, msg)
	case *mad.RTU:
		expected = m.onRTU(from, msg)
	case *mad.DREQ:
		expected = m.onDREQ(now, from, tid, msg)
	case *mad.DREP:
		expected = m.onDREP(now, from, msg)
	case *mad.SIDRReq:
		m.onSIDRReq(from, tid, msg)
	case *mad.SIDRRep:
		expected = m.onSIDRRep(from, msg)
	}
	if !expected {
		m.stats.Unsolicited++
	}
}

func (m *Manager) send(to Route, tid uint64, msg mad.Message) { m.transmit(to, mad.Encode(tid, msg)) }

func (m *Manager) transmit(to Route, b []byte) {
	m.stats.Sent++
	m.cfg.Send(to, b)
}

// sameSource reports whether a datagram that came by from can be from the far
// end of route. LIDs prove nothing: a port has several, and they change.
func (m *Manager) sameSource(from, route Route) bool {
	return m.cfg.InfiniBand || bare(from.Remote) == bare(route.Remote)
}

// newID returns an unpredictable communication ID that is not in use.
func (m *Manager) newID() uint32 {
	for {
		if id := uint32(m.cfg.Rand()); id != 0 && m.conns[id] == nil && m.lookups[id] == nil {
			return id
		}
	}
}

// bind returns addr, with a port picked at random if it has none, provided that
// it is not taken.
func (m *Manager) bind(addr netip.AddrPort, taken func(netip.AddrPort) bool) (netip.AddrPort, error) {
	if addr.Port() != 0 {
		if taken(addr) {
			return addr, fmt.Errorf("%v: %w", addr, syscall.EADDRINUSE)
		}
		return addr, nil
	}
	// An odd stride visits every port, and does not pile up runs of taken ones.
	r := m.cfg.Rand()
	next, stride := uint16(r), uint16(r>>16)|1
	for range freePorts {
		if try := netip.AddrPortFrom(addr.Addr(), firstFreePort+next%freePorts); !taken(try) {
			return try, nil
		}
		next += stride
	}
	return addr, fmt.Errorf("all %d free ports of %v are taken: %w", freePorts, addr.Addr(), syscall.EADDRNOTAVAIL)
}

// bare returns addr as the wire has it, with no zone.
func bare(addr netip.Addr) netip.Addr { return addr.WithZone("") }

func barePort(addr netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(bare(addr.Addr()), addr.Port())
}

// ends decodes the addresses of a request. If they cannot be served, it returns
// the reason for rejecting it.
func (m *Manager) ends(from Route, space mad.PortSpace, id mad.ServiceID, data []byte) (local, remote netip.AddrPort, reason uint16) {
	port, ok := id.Port(space)
	if !ok {
		return local, remote, mad.RejectNoListener
	}
	h, err := mad.ParseIPHeader(data)
	if err != nil {
		m.stats.Malformed++
		return local, remote, mad.RejectApplication
	}
	src := h.Source.Addr()
	if !m.cfg.InfiniBand {
		// Otherwise the requester could pass for any address it liked.
		if src != bare(from.Remote) || h.Destination != bare(from.Local) {
			return local, remote, mad.RejectApplication
		}
		src = from.Remote
	}
	return netip.AddrPortFrom(h.Destination, port), netip.AddrPortFrom(src, h.Source.Port()), 0
}
