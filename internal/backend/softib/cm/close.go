package cm

import (
	"encoding/binary"
	"fmt"
	"net"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
)

// Close ends the connection, with a REJ during the handshake and a DREQ after it. The
// message has been sent when Close returns. A DREQ is retransmitted until it is answered.
func (c *Conn) Close(now time.Time) {
	c.handler = nil
	switch c.state {
	case reqSent:
		c.abandon(now, net.ErrClosed)
	case reqReceived:
		c.endWithREJ(now, &mad.REJ{About: mad.AboutREQ, Reason: mad.RejectApplication}, net.ErrClosed)
	case repSent:
		c.endWithREJ(now, &mad.REJ{About: mad.AboutOther, Reason: mad.RejectApplication}, net.ErrClosed)
	case established:
		c.disconnect(now, net.ErrClosed)
	}
}

// disconnect ends an established connection by sending a DREQ.
func (c *Conn) disconnect(now time.Time, cause error) {
	c.releaseAddrs()
	c.sendDREQ(now)
	c.fail(cause)
}

// sendDREQ sends a DREQ, and retransmits it until it is answered.
func (c *Conn) sendDREQ(now time.Time) {
	m := c.m
	c.state = dreqSent
	c.moveTo(&m.closing)
	if m.closing.Len() > maxEnded {
		oldest(&m.closing).enterTimeWait(now, nil)
	}
	dreq := &mad.DREQ{IDs: c.ids, RemoteQPN: c.Peer.QPN}
	copy(dreq.Data[:], c.DisconnectData)
	m.startExchange(now, &c.pending, c.Route, mad.Encode(m.cfg.Rand(), dreq), c.timers)
}

// StrayPacket reports a packet for a queue pair that is not connected. If that was closed
// lately and the peer has not confirmed it, the peer has missed the news and is told again, as TCP's reset
// would tell it.
func (m *Manager) StrayPacket(now time.Time, from Route, qpn uint32) {
	c := m.unconfirmed[qpn]
	if c != nil && m.sameSource(from, c.Route) {
		delete(m.unconfirmed, qpn)
		c.sendDREQ(now)
	}
}

// abandon gives up on a handshake. The REJ carries this port's GUID, because this side
// may not know the peer's ID, and the peer then needs the GUID to find the connection.
func (c *Conn) abandon(now time.Time, cause error) {
	rej := &mad.REJ{About: mad.AboutOther, Reason: mad.RejectTimeout, InfoLen: 8}
	binary.BigEndian.PutUint64(rej.Info[:], c.m.cfg.GUID)
	c.endWithREJ(now, rej, cause)
}

func (c *Conn) endWithREJ(now time.Time, rej *mad.REJ, cause error) {
	if c.state == repSent {
		// The peer may count itself connected already, and nothing confirms a REJ.
		c.m.unconfirmed[c.qpn] = c
	}
	rej.IDs = c.ids
	c.sentREJ = rej
	c.m.send(c.Route, c.tid, rej)
	c.enterTimeWait(now, cause)
}

// enterTimeWait ends the connection without sending anything.
func (c *Conn) enterTimeWait(now time.Time, cause error) {
	m := c.m
	c.state = ended
	c.timeWaitEnd = now.Add(timeWaitDuration)
	c.releaseAddrs()
	m.stopExchange(&c.pending)
	c.moveTo(&m.timeWait)
	m.expireTimeWait(now)
	c.fail(cause)
}

// fail records the first cause, and calls the handler for the last time.
func (c *Conn) fail(cause error) {
	if c.err == nil {
		c.err = cause
	}
	if h := c.handler; h != nil {
		c.handler = nil
		h(c.err)
	}
}

// releaseAddrs lets other connections use the source port and the peer's queue pair.
func (c *Conn) releaseAddrs() {
	deleteIfEqual(c.m.byPeerQP, c.peerQP(), c)
	deleteIfEqual(c.m.byAddrs, addrPair{c.Local, c.Remote}, c)
}

// forget removes what remains of a connection in time-wait.
func (c *Conn) forget() {
	c.leaveList()
	delete(c.m.conns, c.ids.LocalID)
	deleteIfEqual(c.m.unconfirmed, c.qpn, c)
	deleteIfEqual(c.m.requests, requestKey{c.peerGUID, c.ids.RemoteID}, c)
}

// expireTimeWait forgets the connections whose time-wait is over, and any beyond maxEnded.
func (m *Manager) expireTimeWait(now time.Time) {
	for m.timeWait.Len() > 0 {
		c := oldest(&m.timeWait)
		if m.timeWait.Len() <= maxEnded && c.timeWaitEnd.After(now) {
			return
		}
		c.forget()
	}
}

// evictStale ends the connection that uses a peer's queue pair, and reports whether
// there was one. A peer that offers the queue pair for a new connection must have
// forgotten the old one.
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
		old.enterTimeWait(now, cause)
	}
	return true
}

func (m *Manager) onDREQ(now time.Time, from Route, tid uint64, dreq *mad.DREQ) bool {
	c := m.findConn(from, dreq.IDs)
	known := c != nil && c.state != reqSent && c.state != reqReceived
	if known && c.state != ended && dreq.RemoteQPN != c.qpn {
		return false
	}
	if known {
		from.Interface = c.Route.Interface
	}
	// Answer even for an unknown connection, because the peer waits for the DREP.
	m.send(from, tid, &mad.DREP{IDs: swapIDs(dreq.IDs)})
	if !known {
		return false
	}
	// The active side sends a DREQ only after it got the REP, so this replaces a lost RTU.
	c.Establish()
	if c.state == ended {
		m.stats.Duplicates++
	} else {
		c.PeerDisconnectData = dreq.Data[:]
		c.enterTimeWait(now, verbs.ErrDisconnected)
	}
	return true
}

func (m *Manager) onDREP(now time.Time, from Route, drep *mad.DREP) bool {
	c := m.findConn(from, drep.IDs)
	if c == nil {
		return false
	}
	switch c.state {
	case dreqSent:
		c.enterTimeWait(now, nil)
	case ended:
		m.stats.Duplicates++
	default:
		return false
	}
	return true
}
