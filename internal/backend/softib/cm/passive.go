package cm

import (
	"cmp"
	"container/list"
	"errors"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/qos"
)

// A Listener holds the requests for one address and port.
type Listener struct {
	m          *Manager
	addr       netip.AddrPort
	notify     func()
	backlog    list.List // of *Conn, oldest first
	maxBacklog int
}

// Listen listens on one address. Port 0 picks a free port, and a backlog of 0 means
// verbs.DefaultBacklog. notify is called for each request that joins the backlog. A
// request that finds the backlog full is dropped, and its sender retransmits it.
func (m *Manager) Listen(addr netip.AddrPort, backlog int, notify func()) (*Listener, error) {
	addr, err := m.bind(addr, func(a netip.AddrPort) bool { return m.listeners[bindKey(a)] != nil })
	if err != nil {
		return nil, err
	}
	if backlog <= 0 {
		backlog = verbs.DefaultBacklog
	}
	l := &Listener{m: m, addr: addr, notify: notify, maxBacklog: backlog}
	m.listeners[bindKey(addr)] = l
	return l, nil
}

// Addr returns the address and port that are bound.
func (l *Listener) Addr() netip.AddrPort { return l.addr }

// Len returns the number of requests in the backlog.
func (l *Listener) Len() int { return l.backlog.Len() }

// Next takes the oldest request from the backlog, or returns nil. The caller must answer
// it with Accept, Reject or Close. Until then, each retransmitted REQ gets an MRA.
func (l *Listener) Next() *Conn {
	if l.backlog.Len() == 0 {
		return nil
	}
	c := oldest(&l.backlog)
	c.leaveList()
	l.m.stopExchange(&c.pending)
	return c
}

// Close frees the port, and rejects the backlog as if nothing had been listening.
func (l *Listener) Close(now time.Time) {
	deleteIfEqual(l.m.listeners, bindKey(l.addr), l)
	for l.Len() > 0 {
		c := l.Next()
		c.endWithREJ(now, &mad.REJ{About: mad.AboutREQ, Reason: mad.RejectNoListener}, net.ErrClosed)
	}
}

var errAnswered = errors.New("the request has been accepted already")

// Accept answers a request with a REP. The peer may then send at once, so the queue
// pair must be ready. If the request has been withdrawn, Accept returns why. It does not
// call h before it returns. The given timers govern the REP and later the DREQ, and
// those that the REQ suggests are ignored.
func (c *Conn) Accept(now time.Time, p Params, timers qos.CMTimers, h Handler) error {
	if c.state != reqReceived {
		return cmp.Or(c.err, errAnswered)
	}
	if err := verbs.CheckSize("private data", len(p.Data), MaxAcceptData); err != nil {
		return err
	}
	c.state = repSent
	c.qpn = p.QPN
	c.timers = withDefaults(timers)
	c.handler = h
	rep := &mad.REP{
		IDs:                c.ids,
		GUID:               c.m.cfg.GUID,
		QPN:                p.QPN,
		PSN:                p.PSN,
		QKey:               p.QKey,
		RNRRetries:         p.RNRRetries,
		AckDelay:           p.AckDelay,
		ResponderResources: p.ResponderDepth,
		InitiatorDepth:     p.InitiatorDepth,
	}
	copy(rep.Data[:], p.Data)
	c.m.startExchange(now, &c.pending, c.Route, mad.Encode(c.tid, rep), c.timers)
	return nil
}

// Reject answers a request with a REJ. It does nothing if the request has been answered.
func (c *Conn) Reject(now time.Time, data []byte) error {
	if c.state != reqReceived {
		return nil
	}
	if err := verbs.CheckSize("private data", len(data), MaxRejectData); err != nil {
		return err
	}
	rej := &mad.REJ{About: mad.AboutREQ, Reason: mad.RejectApplication}
	copy(rej.Data[:], data)
	c.endWithREJ(now, rej, net.ErrClosed)
	return nil
}

// RejectMTU is like Reject, for a request whose MTU is larger than supported.
func (c *Conn) RejectMTU(now time.Time, supported int) {
	if c.state == reqReceived {
		rej := &mad.REJ{About: mad.AboutREQ}
		setMTUReason(rej, mad.MTUWithin(supported))
		c.endWithREJ(now, rej, net.ErrClosed)
	}
}

func setMTUReason(rej *mad.REJ, supported mad.MTU) {
	rej.Reason = mad.RejectMTU
	rej.InfoLen = 1
	rej.Info[0] = byte(supported) << 4
	copy(rej.Data[:], verbs.MTUData(supported.Bytes())) // librdmacm passes on only this.
}

// Establish tells an accepted connection that its queue pair has received a packet,
// which proves as much as an RTU. In any other state it does nothing.
func (c *Conn) Establish() {
	if c.state == repSent {
		c.establish()
	}
}

func (m *Manager) onRTU(from Route, rtu *mad.RTU) bool {
	c := m.findConn(from, rtu.IDs)
	switch {
	case c == nil || c.active || c.state == reqReceived:
		return false
	case c.state == repSent:
		c.establish()
	case c.sentREJ != nil:
		// The peer missed the REJ, and believes that it is connected.
		c.resendREJ(mad.AboutOther)
	default:
		m.stats.Duplicates++
	}
	return true
}

func (c *Conn) resendREJ(about mad.Subject) {
	rej := *c.sentREJ
	rej.About = about
	c.m.send(c.Route, c.tid, &rej)
}

func (m *Manager) onREQ(now time.Time, from Route, tid uint64, req *mad.REQ) {
	if req.LocalID == 0 {
		m.stats.Malformed++
		return
	}
	c := m.requests[requestKey{req.GUID, req.LocalID}]
	switch {
	case c == nil:
		m.onNewREQ(now, from, tid, req)
	case !m.sameSource(from, c.Route):
		m.stats.Unsolicited++
	case c.state == ended && (c.tid != tid || c.Peer.QPN != req.QPN):
		c.forget() // The peer has reused its ID for a new connection.
		m.onNewREQ(now, from, tid, req)
	default:
		c.onDuplicateREQ(now)
	}
}

// onNewREQ adds a request to its listener's backlog. A request that it rejects or
// drops leaves no state behind.
func (m *Manager) onNewREQ(now time.Time, from Route, tid uint64, req *mad.REQ) {
	route := m.returnRoute(from, req)
	addrs, addrReason := m.parseRequestAddrs(from, mad.SpaceTCP, req.Service, req.Data[:])
	l := m.listeners[addrs.local]
	gidsMatch := req.Primary.LocalGID == withoutZone(from.Remote) && req.Primary.RemoteGID == withoutZone(from.Local)
	gidsValid := m.cfg.InfiniBand || gidsMatch
	stale := false
	if gidsValid {
		stale = m.evictStale(now, qpKey{withoutZone(route.Remote), req.GUID, req.QPN})
	}

	rej := &mad.REJ{IDs: mad.IDs{RemoteID: req.LocalID}, About: mad.AboutREQ}
	switch {
	case !gidsValid:
		rej.Reason = mad.RejectGID
	case stale:
		rej.Reason = mad.RejectStale
	case addrReason != 0:
		rej.Reason = addrReason
	case l == nil:
		rej.Reason = mad.RejectNoListener
	case req.Transport != mad.TransportRC:
		rej.Reason = mad.RejectTransport
	default:
		if supported := m.maxMTU(route); req.MTU == 0 || req.MTU > supported {
			setMTUReason(rej, supported)
		}
	}
	if rej.Reason != 0 {
		m.send(from, tid, rej)
		return
	}
	if l.backlog.Len() >= l.maxBacklog {
		m.stats.Overflowed++
		return
	}

	c := m.newConn(reqReceived)
	c.Local, c.Remote = l.addr, addrs.remote
	c.Route = route
	c.MTU = req.MTU.Bytes()
	c.ids.RemoteID = req.LocalID
	c.tid = tid
	c.peerGUID = req.GUID
	c.PeerSourcePort = from.SourcePort
	c.Peer = Params{
		QPN:            req.QPN,
		PSN:            req.PSN,
		QKey:           req.QKey,
		InitiatorDepth: req.InitiatorDepth,
		ResponderDepth: req.ResponderResources,
		RNRRetries:     req.RNRRetries,
		Retries:        req.Retries,
		AckTimeout:     req.Primary.AckTimeout,
		Data:           slices.Clone(req.Data[mad.IPHeaderSize:]), // so that the REQ can be collected
	}
	m.requests[requestKey{req.GUID, req.LocalID}] = c
	m.byPeerQP[c.peerQP()] = c
	c.moveTo(&l.backlog)
	m.timers.set(&c.pending.timer, now.Add(backlogTimeout))
	l.notify()
}

func (m *Manager) maxMTU(r Route) mad.MTU {
	if m.cfg.MTU == nil {
		return mad.MTU4096
	}
	return mad.MTUWithin(m.cfg.MTU(r))
}

// returnRoute reverses the path in a REQ, to give the route back to its sender.
func (m *Manager) returnRoute(from Route, req *mad.REQ) Route {
	p := &req.Primary
	r := Route{
		Local:        from.Local,
		Remote:       from.Remote,
		TrafficClass: p.TrafficClass,
		FlowLabel:    p.FlowLabel,
		PKey:         req.PKey,
	}
	if !m.cfg.InfiniBand {
		return r
	}
	r.Local, r.Remote = p.RemoteGID, p.LocalGID
	r.LocalLID, r.RemoteLID = p.RemoteLID, p.LocalLID
	r.HopLimit = p.HopLimit
	r.ServiceLevel = p.ServiceLevel
	// The permissive LID names no port, so the datagram's own LID is used instead.
	if p.LocalLID == mad.PermissiveLID {
		r.RemoteLID = from.RemoteLID
		r.ServiceLevel = from.ServiceLevel
	}
	if p.RemoteLID == mad.PermissiveLID {
		r.LocalLID = from.LocalLID
	}
	return r
}

// onDuplicateREQ sends the answer again, or an MRA if there is no answer yet.
func (c *Conn) onDuplicateREQ(now time.Time) {
	m := c.m
	m.stats.Duplicates++
	switch {
	case c.state == reqReceived:
		if c.list != nil { // The request is still in the backlog.
			m.timers.set(&c.pending.timer, now.Add(backlogTimeout))
		}
		m.send(c.Route, c.tid, &mad.MRA{IDs: c.ids, About: mad.AboutREQ, ServiceTimeout: mraTimeoutExponent})
	case c.state == repSent:
		m.sendEncoded(c.Route, c.pending.message)
	case c.sentREJ != nil:
		c.resendREJ(mad.AboutREQ)
	case c.state == ended:
		m.send(c.Route, c.tid, &mad.REJ{IDs: c.ids, About: mad.AboutREQ, Reason: mad.RejectStale})
	}
}
