package cm

import (
	"container/list"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/qos"
)

// Params are what one end tells the other about its queue pair.
type Params struct {
	QPN uint32
	// PSN is the first that the end which sent it expects to receive.
	PSN uint32
	// InitiatorDepth and ResponderDepth are the RDMA Reads that the sender
	// would have in flight, and serves at once.
	InitiatorDepth, ResponderDepth uint8
	// RNRRetries is for the other end's queue pair, and so are Retries and the
	// exponent AckTimeout, which only a request carries.
	RNRRetries, Retries, AckTimeout uint8
	// Data is the private data. It arrives padded with zeros.
	Data []byte
}

// A Handler hears what becomes of a connection: nil once it is established, and
// then, or instead, the error that ended it. It hears nothing after an error,
// Reject or Close. At the end that dials it hears nil before the peer is told
// that it may send, so that it can make the queue pair ready.
//
// The errors are a *verbs.RejectError, an *MTUError, or wrap
// verbs.ErrUnreachable, verbs.ErrDisconnected or verbs.ErrPeerLost.
type Handler func(error)

type state uint8

const (
	reqSent     state = iota // dialed, and awaiting a REP
	reqReceived              // awaiting Accept or Reject
	repSent                  // accepted, and awaiting an RTU
	established
	dreqSent // closed, and awaiting a DREP
	ended    // in time-wait, or forgotten
)

// A Conn is one connection, from its request to the end of its time-wait.
type Conn struct {
	// Local, Remote, Route and MTU, in bytes, are fixed from the start.
	Local, Remote netip.AddrPort
	Route         Route
	MTU           int
	// Peer is what the other end sent. It is set in a request, and otherwise
	// once the connection is established.
	Peer Params
	// Farewell, which the owner may set before Close, is the private data of
	// the DREQ. PeerFarewell is that of the peer's, padded with zeros, from
	// just before the handler hears of it.
	Farewell, PeerFarewell []byte
	// Insist, which the owner may also set, keeps a DREQ going once its retries
	// are spent, at a slower pace, for as long as it returns true.
	Insist func() bool

	m       *Manager
	state   state
	dialed  bool
	ids     mad.IDs
	tid     uint64
	qpn     uint32
	guid    uint64 // the peer's
	timers  qos.CMTimers
	handler Handler
	err     error
	out     exchange
	// refusal is the REJ that we ended it with, for repeating.
	refusal *mad.REJ
	// A connection is in at most one of a backlog, closing and waiting.
	queue   *list.List
	place   *list.Element
	expires time.Time
}

func (m *Manager) newConn(s state) *Conn {
	c := &Conn{m: m, state: s, ids: mad.IDs{LocalID: m.newID()}}
	c.out.Owner = c.onTimer
	m.conns[c.ids.LocalID] = c
	return c
}

// Err returns why the connection has ended, or nil if it has not.
func (c *Conn) Err() error { return c.err }

// PeerGUID returns the GUID of the peer's adapter. It is set when Peer is.
func (c *Conn) PeerGUID() uint64 { return c.guid }

// Close ends the connection in whatever way its state calls for. The peer has
// been sent word when it returns; a DREQ is repeated until it is answered.
func (c *Conn) Close(now time.Time) {
	c.handler = nil
	switch c.state {
	case reqSent:
		c.abandon(now, net.ErrClosed)
	case reqReceived:
		c.refuse(now, &mad.REJ{About: mad.AboutREQ, Reason: mad.RejectApplication}, net.ErrClosed)
	case repSent:
		c.refuse(now, &mad.REJ{About: mad.AboutOther, Reason: mad.RejectApplication}, net.ErrClosed)
	case established:
		c.disconnect(now, net.ErrClosed)
	}
}

func (c *Conn) disconnect(now time.Time, cause error) {
	m := c.m
	c.state = dreqSent
	c.release()
	c.enqueue(&m.closing)
	if m.closing.Len() > maxEnded {
		oldest(&m.closing).end(now, nil)
	}
	dreq := &mad.DREQ{IDs: c.ids, RemoteQPN: c.Peer.QPN}
	copy(dreq.Data[:], c.Farewell)
	m.begin(now, &c.out, c.Route, mad.Encode(m.cfg.Rand(), dreq), c.timers)
	c.fail(cause)
}

// abandon gives up on a handshake. The REJ has our GUID, since the peer may
// have to find the connection without an ID of its own.
func (c *Conn) abandon(now time.Time, cause error) {
	rej := &mad.REJ{About: mad.AboutOther, Reason: mad.RejectTimeout, InfoLen: 8}
	binary.BigEndian.PutUint64(rej.Info[:], c.m.cfg.GUID)
	c.refuse(now, rej, cause)
}

func (c *Conn) refuse(now time.Time, rej *mad.REJ, cause error) {
	rej.IDs, c.refusal = c.ids, rej
	c.m.send(c.Route, c.tid, rej)
	c.end(now, cause)
}

// end begins the time-wait.
func (c *Conn) end(now time.Time, cause error) {
	m := c.m
	c.state, c.expires = ended, now.Add(timeWait)
	c.release()
	m.finish(&c.out)
	c.enqueue(&m.waiting)
	m.expire(now)
	c.fail(cause)
}

// fail records the first cause, and tells the handler.
func (c *Conn) fail(cause error) {
	if c.err == nil {
		c.err = cause
	}
	if h := c.handler; h != nil {
		c.handler = nil
		h(c.err)
	}
}

func (c *Conn) establish() {
	c.state = established
	c.m.finish(&c.out)
	c.handler(nil)
}

func (c *Conn) peerQP() qpKey { return qpKey{bare(c.Route.Remote), c.guid, c.Peer.QPN} }

// release frees the source port and the peer's queue pair for other connections.
func (c *Conn) release() {
	drop(c.m.byPeerQP, c.peerQP(), c)
	drop(c.m.sources, [2]netip.AddrPort{c.Local, c.Remote}, c)
}

func (c *Conn) forget() {
	c.dequeue()
	delete(c.m.conns, c.ids.LocalID)
	drop(c.m.requests, requestKey{c.guid, c.ids.RemoteID}, c)
}

func drop[K, V comparable](m map[K]V, key K, v V) {
	if m[key] == v {
		delete(m, key)
	}
}

func (m *Manager) expire(now time.Time) {
	for m.waiting.Len() > maxEnded || m.waiting.Len() > 0 && !oldest(&m.waiting).expires.After(now) {
		oldest(&m.waiting).forget()
	}
}

func oldest(l *list.List) *Conn { return l.Front().Value.(*Conn) }

func (c *Conn) enqueue(l *list.List) {
	c.dequeue()
	c.queue, c.place = l, l.PushBack(c)
}

func (c *Conn) dequeue() {
	if c.queue != nil {
		c.queue.Remove(c.place)
		c.queue, c.place = nil, nil
	}
}

func (c *Conn) onTimer(now time.Time) {
	if c.state == reqReceived {
		c.abandon(now, verbs.ErrUnreachable)
		return
	}
	if x := &c.out; c.state == dreqSent && x.left == 0 && c.Insist != nil && c.Insist() {
		x.left, x.interval = 1, max(x.interval, min(2*x.interval, insistInterval))
	}
	switch err := c.m.repeat(now, &c.out, c.Route); {
	case err == nil:
	case c.state == dreqSent:
		c.end(now, nil)
	default:
		c.abandon(now, err)
	}
}

// find returns the connection that a message with the given IDs is for, or nil.
func (m *Manager) find(from Route, ids mad.IDs) *Conn {
	c := m.conns[ids.RemoteID]
	if c == nil || !m.sameSource(from, c.Route) || c.ids.RemoteID != 0 && c.ids.RemoteID != ids.LocalID {
		return nil
	}
	return c
}

func swapped(ids mad.IDs) mad.IDs { return mad.IDs{LocalID: ids.RemoteID, RemoteID: ids.LocalID} }

// evictStale ends the connection, if any, that has the queue pair which a peer
// now offers for another: the peer must have forgotten it.
func (m *Manager) evictStale(now time.Time, key qpKey) bool {
	old := m.byPeerQP[key]
	if old == nil {
		return false
	}
	m.stats.Stale++
	cause := fmt.Errorf("%w: it has restarted, and reused the connection's queue pair number", verbs.ErrPeerLost)
	if old.state == established {
		old.disconnect(now, cause)
	} else {
		old.end(now, cause)
	}
	return true
}

func (m *Manager) onMRA(now time.Time, from Route, mra *mad.MRA) bool {
	c := m.find(from, mra.IDs)
	if c == nil {
		return false
	}
	awaited := c.state == reqSent && mra.About == mad.AboutREQ || c.state == repSent && mra.About == mad.AboutREP
	switch {
	case !awaited:
	case c.out.grace.IsZero():
		c.out.grace = now.Add(qos.Timeout(min(mra.ServiceTimeout, serviceTimeout)))
	default: // Only the first counts, or a peer could keep us for ever.
		m.stats.Duplicates++
	}
	return awaited
}

func (m *Manager) onREJ(now time.Time, from Route, rej *mad.REJ) bool {
	c := m.find(from, rej.IDs)
	if c == nil && rej.Reason == mad.RejectTimeout {
		c = m.requests[requestKey{binary.BigEndian.Uint64(rej.Info[:]), rej.LocalID}]
	}
	switch {
	case c == nil || !m.sameSource(from, c.Route):
		return false
	case c.state == ended:
		m.stats.Duplicates++
	case c.state == reqSent:
		c.end(now, rejection(rej, c.MTU))
	case rej.Reason == mad.RejectTimeout:
		c.end(now, fmt.Errorf("%w: it gave up on the handshake", verbs.ErrDisconnected))
	default:
		c.end(now, fmt.Errorf("%w: it rejected the connection (reason %d)", verbs.ErrDisconnected, rej.Reason))
	}
	return true
}

func (m *Manager) onDREQ(now time.Time, from Route, tid uint64, dreq *mad.DREQ) bool {
	c := m.find(from, dreq.IDs)
	known := c != nil && c.state != reqSent && c.state != reqReceived
	if known && c.state != ended && dreq.RemoteQPN != c.qpn {
		return false
	}
	// Answer even for a connection that is not known: its peer is waiting.
	m.send(from, tid, &mad.DREP{IDs: swapped(dreq.IDs)})
	if !known {
		return false
	}
	// Only an end that had the REP sends a DREQ, so it stands for a lost RTU.
	c.Establish()
	if c.state == ended {
		m.stats.Duplicates++
	} else {
		c.PeerFarewell = dreq.Data[:]
		c.end(now, verbs.ErrDisconnected)
	}
	return true
}

func (m *Manager) onDREP(now time.Time, from Route, drep *mad.DREP) bool {
	switch c := m.find(from, drep.IDs); {
	case c != nil && c.state == dreqSent:
		c.end(now, nil)
	case c != nil && c.state == ended:
		m.stats.Duplicates++
	default:
		return false
	}
	return true
}
