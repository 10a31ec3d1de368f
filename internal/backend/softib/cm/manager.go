package cm

import (
	"container/list"
	"crypto/rand"
	"encoding/binary"
	"net/netip"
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
	// timeWaitDuration is how long an ended connection is remembered, so that a late
	// duplicate gets the same answer as the original. Linux retransmits every 4.6 s.
	timeWaitDuration = 15 * time.Second
	// maxEnded bounds the connections in time-wait and, separately, those that await a
	// DREP. The oldest are dropped first.
	maxEnded = 4096
	// extendedDREQInterval is where the backoff of a DREQ stops, once
	// Conn.KeepRetrying has extended it.
	extendedDREQInterval = 250 * time.Millisecond
	// mraTimeoutExponent encodes 69 s. It is the time that this end asks for in an MRA,
	// and the most that it grants to the peer's.
	mraTimeoutExponent = 24
	// backlogTimeout is how long a request stays in a backlog without a retransmission.
	// It is long because the sender may wait out an MRA before it retransmits.
	backlogTimeout = 150 * time.Second
)

// Config configures a Manager.
type Config struct {
	// InfiniBand says that the port has LIDs. Otherwise it is a RoCE port.
	InfiniBand bool
	// GUID identifies the adapter to peers. Zero picks a random one.
	GUID uint64
	// Send sends a datagram to queue pair 1 at the far end of a route. It may keep the
	// bytes, but must not change them.
	Send func(Route, []byte)
	// MTU returns the largest payload that works on a route. A request for more is
	// rejected with that figure. If MTU is nil, every size is allowed.
	MTU func(Route) int
	// Rand is the source of identifiers. If it is nil, crypto/rand is used.
	Rand func() uint64
}

// Stats count datagrams.
type Stats struct {
	Sent, Received int64
	// Retransmitted counts datagrams that were sent again because no answer came.
	Retransmitted int64
	// Duplicates counts copies of messages that had already been handled.
	Duplicates int64
	// Malformed counts datagrams that could not be decoded.
	Malformed int64
	// Unsolicited counts messages that fit no connection in its present state.
	Unsolicited int64
	// Overflowed counts requests that found the backlog full.
	Overflowed int64
	// Stale counts messages which showed that a peer had forgotten a connection.
	Stale int64
	// Resolutions counts SIDR requests that were received.
	Resolutions int64
}

// A Manager is the connection manager of one port.
type Manager struct {
	cfg   Config
	stats Stats

	conns       map[uint32]*Conn     // every connection, by its local ID
	requests    map[requestKey]*Conn // passive connections, to recognise a duplicate REQ
	byPeerQP    map[qpKey]*Conn      // live connections, to detect stale ones
	byAddrs     map[addrPair]*Conn   // live active connections, to keep source ports unique
	unconfirmed map[uint32]*Conn     // those in time-wait whose end the peer may have missed, by local queue pair
	lookups     map[uint32]*Lookup   // by request ID
	listeners   map[netip.AddrPort]*Listener
	services    map[netip.AddrPort]*Service

	timers timerQueue
	// These are lists of *Conn, oldest first.
	closing  list.List // awaiting a DREP
	timeWait list.List
}

// A requestKey is how the active side names a connection before it knows the passive
// side's ID.
type requestKey struct {
	guid uint64
	id   uint32
}

// A qpKey names a peer's queue pair. It includes the GID so that one host cannot get
// another's connections declared stale.
type qpKey struct {
	gid  netip.Addr
	guid uint64
	qpn  uint32
}

// An addrPair is the two ends of a connection.
type addrPair struct{ local, remote netip.AddrPort }

// New returns a Manager with no listeners and no connections.
func New(cfg Config) *Manager {
	if cfg.Rand == nil {
		cfg.Rand = cryptoUint64
	}
	if cfg.GUID == 0 {
		cfg.GUID = cfg.Rand()
	}
	return &Manager{
		cfg:         cfg,
		conns:       map[uint32]*Conn{},
		requests:    map[requestKey]*Conn{},
		byPeerQP:    map[qpKey]*Conn{},
		byAddrs:     map[addrPair]*Conn{},
		unconfirmed: map[uint32]*Conn{},
		lookups:     map[uint32]*Lookup{},
		listeners:   map[netip.AddrPort]*Listener{},
		services:    map[netip.AddrPort]*Service{},
	}
}

func cryptoUint64() uint64 {
	var b [8]byte
	_, _ = rand.Read(b[:]) // It never fails.
	return binary.LittleEndian.Uint64(b[:])
}

// Stats returns the counters.
func (m *Manager) Stats() Stats { return m.stats }

// Closing returns the number of closed connections that still await a DREP.
func (m *Manager) Closing() int { return m.closing.Len() }

// Deadline returns when Advance is next due, or the zero Time if no timer is running.
// Time-wait sets no deadline, because other calls expire it as they go.
func (m *Manager) Deadline() time.Time {
	if m.timers.Len() == 0 {
		return time.Time{}
	}
	return m.timers.epoch.Add(m.timers.Next())
}

// Advance handles the retransmissions and timeouts that are due.
func (m *Manager) Advance(now time.Time) {
	m.expireTimeWait(now)
	for {
		t := m.timers.popDue(now)
		if t == nil {
			return
		}
		t.Owner(now)
	}
}

// Receive handles the payload of a datagram that reached queue pair 1 by the route
// from. It keeps no part of b.
func (m *Manager) Receive(now time.Time, from Route, b []byte) {
	m.stats.Received++
	m.expireTimeWait(now)
	tid, msg, err := mad.Decode(b)
	if err != nil {
		m.stats.Malformed++
		return
	}
	// A handler that returns a result reports whether anything expected the message.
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

// send sends a message once, with the transaction ID tid.
func (m *Manager) send(to Route, tid uint64, msg mad.Message) {
	m.sendEncoded(to, mad.Encode(tid, msg))
}

func (m *Manager) sendEncoded(to Route, b []byte) {
	m.stats.Sent++
	m.cfg.Send(to, b)
}

// newID returns an unpredictable communication ID that is not in use.
func (m *Manager) newID() uint32 {
	for {
		id := uint32(m.cfg.Rand())
		if id != 0 && m.conns[id] == nil && m.lookups[id] == nil {
			return id
		}
	}
}

// deleteIfEqual deletes key from m, unless it has come to hold a value other than v.
func deleteIfEqual[K, V comparable](m map[K]V, key K, v V) {
	if m[key] == v {
		delete(m, key)
	}
}
