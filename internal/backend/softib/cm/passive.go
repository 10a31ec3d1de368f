package cm

import (
	"cmp"
	"container/list"
	"errors"
	"net"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A Listener holds the requests for one address and port.
type Listener struct {
	m       *Manager
	addr    netip.AddrPort
	limit   int
	notify  func()
	backlog list.List // of *Conn
}

// Listen listens on one address. Port 0 picks a free port, and a backlog of 0
// is verbs.DefaultBacklog. It calls notify for each request that joins the
// backlog. Those that find it full are dropped, for their senders to repeat.
func (m *Manager) Listen(addr netip.AddrPort, backlog int, notify func()) (*Listener, error) {
	addr, err := m.bind(addr, func(a netip.AddrPort) bool { return m.listeners[barePort(a)] != nil })
	if err != nil {
		return nil, err
	}
	l := &Listener{m: m, addr: addr, limit: cmp.Or(max(backlog, 0), verbs.DefaultBacklog), notify: notify}
	m.listeners[barePort(addr)] = l
	return l, nil
}

// Addr returns the address and port that are bound.
func (l *Listener) Addr() netip.AddrPort { return l.addr }

// Len returns the number of requests in the backlog.
func (l *Listener) Len() int { return l.backlog.Len() }

// Next takes the oldest request from the backlog, or returns nil. The caller
// must end it with Accept, Reject or Close; until then its sender is asked to
// wait.
func (l *Listener) Next() *Conn {
	if l.backlog.Len() == 0 {
		return nil
	}
	c := oldest(&l.backlog)
	c.dequeue()
	l.m.finish(&c.out)
	return c
}

// Close frees the port and rejects the backlog, as if nothing had listened.
func (l *Listener) Close(now time.Time) {
	drop(l.m.listeners, barePort(l.addr), l)
	for c := l.Next(); c != nil; c = l.Next() {
		c.refuse(now, &mad.REJ{About: mad.AboutREQ, Reason: mad.RejectNoListener}, net.ErrClosed)
	}
}

var errAnswered = errors.New("the request has been accepted already")

// Accept answers a request, whose sender may then send at once: the queue pair
// must be ready. If the request has been withdrawn, Accept says why. It does
// not call h before it returns. The timers, not those that the requester
// suggests, govern the REP and later the DREQ.
func (c *Conn) Accept(now time.Time, p Params, timers qos.CMTimers, h Handler) error {
	if c.state != reqReceived {
		return cmp.Or(c.err, errAnswered)
	}
	if err := verbs.CheckSize("private data", len(p.Data), MaxAcceptData); err != nil {
		return err
	}
	c.state, c.qpn, c.timers, c.handler = repSent, p.QPN, withDefaults(timers), h
	rep := &mad.REP{
		IDs: c.ids, GUID: c.m.cfg.GUID, QPN: p.QPN, PSN: p.PSN, RNRRetries: p.RNRRetries,
		ResponderResources: p.ResponderDepth, InitiatorDepth: p.InitiatorDepth,
	}
	copy(rep.Data[:], p.Data)
	c.m.begin(now, &c.out, c.Route, mad.Encode(c.tid, rep), c.timers)
	return nil
}

// Reject refuses a request. It does nothing to one that has been answered.
func (c *Conn) Reject(now time.Time, data []byte) error {
	if c.state != reqReceived {
		return nil
	}
	if err := verbs.CheckSize("private data", len(data), MaxRejectData); err != nil {
		return err
	}
	rej := &mad.REJ{About: mad.AboutREQ, Reason: mad.RejectApplication}
	copy(rej.Data[:], data)
	c.refuse(now, rej, net.ErrClosed)
	return nil
}

// RejectMTU is Reject for a request whose MTU turns out to be over supported.
func (c *Conn) RejectMTU(now time.Time, supported int) {
	if c.state == reqReceived {
		rej := &mad.REJ{About: mad.AboutREQ}
		setMTU(rej, mad.MTUWithin(supported))
		c.refuse(now, rej, net.ErrClosed)
	}
}

func setMTU(rej *mad.REJ, supported mad.MTU) {
	rej.Reason, rej.InfoLen, rej.Info[0] = mad.RejectMTU, 1, byte(supported)<<4
}

// Establish tells an accepted connection that its queue pair has received a
// packet, which is as good as an RTU. In any other state it does nothing.
func (c *Conn) Establish() {
	if c.state == repSent {
		c.establish()
	}
}

func (m *Manager) onRTU(from Route, rtu *mad.RTU) bool {
	switch c := m.find(from, rtu.IDs); {
	case c == nil || c.dialed || c.state == reqReceived:
		return false
	case c.state == repSent:
		c.establish()
	case c.refusal != nil: // The peer missed it, and believes that it is connected.
		rej := *c.refusal
		rej.About = mad.AboutOther
		m.send(c.Route, c.tid, &rej)
	default:
		m.stats.Duplicates++
	}
	return true
}

func (m *Manager) onREQ(now time.Time, from Route, tid uint64, req *mad.REQ) {
	if req.LocalID == 0 {
		m.stats.Malformed++
		return
	}
	key := requestKey{req.GUID, req.LocalID}
	switch c := m.requests[key]; {
	case c == nil:
	case !m.sameSource(from, c.Route):
		m.stats.Unsolicited++
		return
	case c.state == ended && (c.tid != tid || c.Peer.QPN != req.QPN):
		c.forget() // The ID has been reused.
	default:
		c.onRepeatedREQ(now)
		return
	}

	// A request that is refused here leaves nothing behind.
	rej := &mad.REJ{IDs: mad.IDs{RemoteID: req.LocalID}, About: mad.AboutREQ}
	route := m.returnRoute(from, req)
	local, remote, reason := m.ends(from, mad.SpaceTCP, req.Service, req.Data[:])
	l := m.listeners[local]
	switch {
	case !m.cfg.InfiniBand && (req.Primary.LocalGID != bare(from.Remote) || req.Primary.RemoteGID != bare(from.Local)):
		rej.Reason = mad.RejectGID
	case m.evictStale(now, qpKey{bare(route.Remote), req.GUID, req.QPN}):
		rej.Reason = mad.RejectStale
	case reason != 0:
		rej.Reason = reason
	case l == nil:
		rej.Reason = mad.RejectNoListener
	case req.Transport != mad.TransportRC:
		rej.Reason = mad.RejectTransport
	default:
		if most := m.mtu(route); req.MTU == 0 || req.MTU > most {
			setMTU(rej, most)
		}
	}
	if rej.Reason != 0 {
		m.send(from, tid, rej)
		return
	}
	if l.backlog.Len() >= l.limit {
		m.stats.Overflowed++
		return
	}

	c := m.newConn(reqReceived)
	c.Local, c.Remote, c.Route, c.MTU = l.addr, remote, route, req.MTU.Bytes()
	c.ids.RemoteID, c.tid, c.guid = req.LocalID, tid, req.GUID
	c.Peer = Params{
		QPN: req.QPN, PSN: req.PSN, InitiatorDepth: req.InitiatorDepth, ResponderDepth: req.ResponderResources,
		RNRRetries: req.RNRRetries, Retries: req.Retries, AckTimeout: req.Primary.AckTimeout,
		Data: req.Data[mad.IPHeaderSize:],
	}
	m.requests[key], m.byPeerQP[c.peerQP()] = c, c
	c.enqueue(&l.backlog)
	m.timers.set(&c.out.timer, now.Add(backlogLife))
	l.notify()
}

func (m *Manager) mtu(r Route) mad.MTU {
	if m.cfg.MTU == nil {
		return mad.MTU4096
	}
	return mad.MTUWithin(m.cfg.MTU(r))
}

// returnRoute turns round the path that a request names.
func (m *Manager) returnRoute(from Route, req *mad.REQ) Route {
	p := &req.Primary
	r := Route{Local: from.Local, Remote: from.Remote, TrafficClass: p.TrafficClass, FlowLabel: p.FlowLabel, PKey: req.PKey}
	if !m.cfg.InfiniBand {
		return r
	}
	r.Local, r.Remote, r.HopLimit = p.RemoteGID, p.LocalGID, p.HopLimit
	r.LocalLID, r.RemoteLID, r.ServiceLevel = p.RemoteLID, p.LocalLID, p.ServiceLevel
	if p.LocalLID == mad.PermissiveLID {
		r.RemoteLID, r.ServiceLevel = from.RemoteLID, from.ServiceLevel
	}
	if p.RemoteLID == mad.PermissiveLID {
		r.LocalLID = from.LocalLID
	}
	return r
}

func (c *Conn) onRepeatedREQ(now time.Time) {
	m := c.m
	m.stats.Duplicates++
	switch {
	case c.state == reqReceived:
		if c.queue != nil {
			m.timers.set(&c.out.timer, now.Add(backlogLife))
		}
		m.send(c.Route, c.tid, &mad.MRA{IDs: c.ids, About: mad.AboutREQ, ServiceTimeout: serviceTimeout})
	case c.state == repSent:
		m.transmit(c.Route, c.out.message)
	case c.refusal != nil:
		rej := *c.refusal
		rej.About = mad.AboutREQ
		m.send(c.Route, c.tid, &rej)
	case c.state == ended:
		m.send(c.Route, c.tid, &mad.REJ{IDs: c.ids, About: mad.AboutREQ, Reason: mad.RejectStale})
	}
}
