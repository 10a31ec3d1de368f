package cm

import (
	"container/list"
	"encoding/binary"
	"fmt"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/qos"
)

// Params are what one end tells the other about its queue pair.
type Params struct {
	// QPN is the number of the sender's queue pair.
	QPN uint32
	// PSN is the first packet sequence number that the sender expects to receive.
	PSN uint32
	// InitiatorDepth is how many RDMA Reads the sender wants to have in flight, and
	// ResponderDepth is how many it serves at once.
	InitiatorDepth, ResponderDepth uint8
	// RNRRetries, Retries and the exponent AckTimeout are settings for the other end's
	// queue pair. Only a REQ carries the last two.
	RNRRetries, Retries, AckTimeout uint8
	// AckDelay is the exponent of the longest time that the sender takes to acknowledge a
	// packet. Only a REP carries it, and it is not kept from one that arrives.
	AckDelay uint8
	// QKey has no meaning for a reliable connection, and is only passed on.
	QKey uint32
	// Data is the private data. It arrives padded with zeros.
	Data []byte
}

// A Handler is called with nil when a connection is established, and with an error
// when the connection or its handshake ends. It is not called again after an error,
// Reject or Close. On the active side it is called with nil before the RTU lets the
// peer send, so that it can make the queue pair ready.
//
// An error is a *verbs.RejectError or an *MTUError, or it wraps verbs.ErrUnreachable,
// verbs.ErrDisconnected or verbs.ErrPeerLost.
type Handler func(error)

type state uint8

const (
	reqSent     state = iota // the active side awaits a REP
	reqReceived              // the passive side awaits a call to Accept or Reject
	repSent                  // the passive side awaits an RTU
	established
	dreqSent // this side has closed, and awaits a DREP
	ended    // the connection is in time-wait, or has been forgotten
)

// A Conn is one connection, from its REQ to the end of its time-wait.
type Conn struct {
	// Local, Remote, Route and MTU are fixed from the start. MTU is in bytes.
	Local, Remote netip.AddrPort
	Route         Route
	MTU           int
	// Peer is what the other end sent. The passive side has it from the start, and the
	// active side once the connection is established.
	Peer Params
	// PeerSourcePort is the Route.SourcePort of the message that brought Peer.
	PeerSourcePort uint16
	// DisconnectData is the private data of the DREQ. The owner may set it before Close.
	DisconnectData []byte
	// PeerDisconnectData is the private data of the peer's DREQ, padded with zeros. It
	// is set just before the handler is told of the disconnection.
	PeerDisconnectData []byte
	// KeepRetrying, which the owner may set, is asked each time that a DREQ has used up
	// its retries. While it returns true the DREQ is still retransmitted, with backoff.
	KeepRetrying func() bool

	m        *Manager
	state    state
	active   bool // this side sent the REQ
	ids      mad.IDs
	tid      uint64 // the transaction ID of the handshake
	qpn      uint32
	peerGUID uint64
	timers   qos.CMTimers
	handler  Handler
	err      error
	// pending is the message that awaits an answer. While the connection is in a
	// backlog, its timer serves for backlogTimeout.
	pending exchange
	// sentREJ is the REJ with which this side ended the connection, kept to answer duplicates.
	sentREJ *mad.REJ

	// A connection is in at most one list: a backlog, Manager.closing or Manager.timeWait.
	list        *list.List
	element     *list.Element
	timeWaitEnd time.Time
}

func (m *Manager) newConn(s state) *Conn {
	c := &Conn{m: m, state: s, ids: mad.IDs{LocalID: m.newID()}}
	c.pending.Owner = c.onTimer
	m.conns[c.ids.LocalID] = c
	return c
}

// Err returns why the connection has ended, or nil if it has not.
func (c *Conn) Err() error { return c.err }

// PeerGUID returns the GUID of the peer's adapter. It is set when Peer is.
func (c *Conn) PeerGUID() uint64 { return c.peerGUID }

func (c *Conn) peerQP() qpKey { return qpKey{withoutZone(c.Route.Remote), c.peerGUID, c.Peer.QPN} }

func (c *Conn) establish() {
	c.state = established
	c.m.stopExchange(&c.pending)
	c.handler(nil)
}

func oldest(l *list.List) *Conn { return l.Front().Value.(*Conn) }

// moveTo puts c at the end of l, and takes it out of any other list.
func (c *Conn) moveTo(l *list.List) {
	c.leaveList()
	c.list = l
	c.element = l.PushBack(c)
}

func (c *Conn) leaveList() {
	if c.list != nil {
		c.list.Remove(c.element)
		c.list, c.element = nil, nil
	}
}

// onTimer retransmits the pending message, or gives up.
func (c *Conn) onTimer(now time.Time) {
	if c.state == reqReceived {
		c.abandon(now, verbs.ErrUnreachable) // backlogTimeout has passed.
		return
	}
	x := &c.pending
	if c.state == dreqSent && x.retriesLeft == 0 && c.KeepRetrying != nil && c.KeepRetrying() {
		x.retriesLeft = 1
		// An interval that is already longer than the limit stays as it is.
		x.interval = max(x.interval, min(2*x.interval, extendedDREQInterval))
	}
	err := c.m.retransmit(now, x, c.Route)
	if err == nil {
		return
	}
	if c.state == dreqSent {
		c.m.unconfirmed[c.qpn] = c
		c.enterTimeWait(now, nil)
	} else {
		c.abandon(now, err)
	}
}

// findConn returns the connection that a message with the given IDs is for, or nil.
// The IDs are as the sender sees them, so its RemoteID is this side's own.
func (m *Manager) findConn(from Route, ids mad.IDs) *Conn {
	c := m.conns[ids.RemoteID]
	if c == nil || !m.sameSource(from, c.Route) {
		return nil
	}
	if c.ids.RemoteID != 0 && c.ids.RemoteID != ids.LocalID {
		return nil
	}
	return c
}

// swapIDs returns ids as the other side sees them.
func swapIDs(ids mad.IDs) mad.IDs { return mad.IDs{LocalID: ids.RemoteID, RemoteID: ids.LocalID} }

func (m *Manager) onMRA(now time.Time, from Route, mra *mad.MRA) bool {
	c := m.findConn(from, mra.IDs)
	if c == nil {
		return false
	}
	aboutPending := (c.state == reqSent && mra.About == mad.AboutREQ) ||
		(c.state == repSent && mra.About == mad.AboutREP)
	if !aboutPending {
		return false
	}
	// Only the first MRA counts. Otherwise a peer could make this side wait for ever.
	if c.pending.mraDeadline.IsZero() {
		c.pending.mraDeadline = now.Add(qos.Timeout(min(mra.ServiceTimeout, mraTimeoutExponent)))
	} else {
		m.stats.Duplicates++
	}
	return true
}

func (m *Manager) onREJ(now time.Time, from Route, rej *mad.REJ) bool {
	c := m.findConn(from, rej.IDs)
	if c == nil && rej.Reason == mad.RejectTimeout {
		// An active side that gives up may not know this side's ID, so it sends its GUID.
		c = m.requests[requestKey{binary.BigEndian.Uint64(rej.Info[:]), rej.LocalID}]
	}
	switch {
	case c == nil || !m.sameSource(from, c.Route):
		return false
	case c.state == ended:
		m.stats.Duplicates++
	case c.state == reqSent:
		c.enterTimeWait(now, rejectError(rej, c.MTU))
	case rej.Reason == mad.RejectTimeout:
		c.enterTimeWait(now, fmt.Errorf("%w: it gave up on the handshake", verbs.ErrDisconnected))
	default:
		err := fmt.Errorf("%w: it rejected the connection (reason %d)", verbs.ErrDisconnected, rej.Reason)
		c.enterTimeWait(now, err)
	}
	return true
}
