package cm

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/qos"
)

// defaultHopLimit is for a RoCE route that sets none.
const defaultHopLimit = 64

// A Dial is a connection to ask for.
type Dial struct {
	// Local and Remote are of one family. A local port of 0 picks a free one.
	Local, Remote netip.AddrPort
	Route         Route
	// MTU is rounded down to one that the wire can name.
	MTU int
	// Rate is a PathRecord's code for the path's rate, or zero.
	Rate uint8
	// Timers govern the REQ and later the DREQ. Zero fields have defaults.
	Timers qos.CMTimers
	Params Params
}

// Connect sends a request. It does not call h before it returns.
func (m *Manager) Connect(now time.Time, d Dial, h Handler) (*Conn, error) {
	if err := checkRequest(d.Local, d.Remote, d.Params.Data, MaxConnectData); err != nil {
		return nil, err
	}
	mtu := mad.MTUWithin(d.MTU)
	if mtu == 0 {
		return nil, fmt.Errorf("an MTU of %d bytes is below the least, %d", d.MTU, mad.MTU256.Bytes())
	}
	local, err := m.bind(d.Local, func(a netip.AddrPort) bool { return m.sources[[2]netip.AddrPort{a, d.Remote}] != nil })
	if err != nil {
		return nil, err
	}
	c := m.newConn(reqSent)
	c.Local, c.Remote, c.Route, c.MTU = local, d.Remote, d.Route, mtu.Bytes()
	c.dialed, c.tid, c.qpn, c.timers, c.handler = true, m.cfg.Rand(), d.Params.QPN, withDefaults(d.Timers), h
	m.sources[[2]netip.AddrPort{local, d.Remote}] = c

	p, r, timeout := d.Params, d.Route, qos.Exponent(c.timers.ResponseTimeout)
	req := &mad.REQ{
		LocalID: c.ids.LocalID, Service: mad.SpaceTCP.Service(d.Remote.Port()), GUID: m.cfg.GUID,
		QPN: p.QPN, PSN: p.PSN, ResponderResources: p.ResponderDepth, InitiatorDepth: p.InitiatorDepth,
		RemoteTimeout: timeout, LocalTimeout: timeout, MaxRetries: uint8(c.timers.Retries),
		Retries: p.Retries, RNRRetries: p.RNRRetries, PKey: r.pkey(), MTU: mtu,
		Primary: mad.Path{
			LocalLID: r.LocalLID, RemoteLID: r.RemoteLID, LocalGID: r.Local, RemoteGID: r.Remote,
			FlowLabel: r.FlowLabel, Rate: d.Rate, TrafficClass: r.TrafficClass, HopLimit: r.HopLimit,
			ServiceLevel: r.ServiceLevel, SubnetLocal: m.cfg.InfiniBand && r.HopLimit <= 1, AckTimeout: p.AckTimeout,
		},
	}
	if !m.cfg.InfiniBand {
		req.Primary.LocalLID, req.Primary.RemoteLID = mad.PermissiveLID, mad.PermissiveLID
		req.Primary.HopLimit = cmp.Or(r.HopLimit, defaultHopLimit)
	}
	putRequestData(req.Data[:], local, d.Remote, p.Data)
	m.begin(now, &c.out, r, mad.Encode(c.tid, req), c.timers)
	return c, nil
}

func checkRequest(local, remote netip.AddrPort, data []byte, limit int) error {
	if !remote.IsValid() || local.Addr().BitLen() != remote.Addr().BitLen() {
		return fmt.Errorf("%v and %v are not addresses of one family", local, remote)
	}
	return verbs.CheckSize("private data", len(data), limit)
}

func putRequestData(b []byte, local, remote netip.AddrPort, data []byte) {
	mad.IPHeader{Source: local, Destination: remote.Addr()}.Put(b)
	copy(b[mad.IPHeaderSize:], data)
}

func (m *Manager) onREP(now time.Time, from Route, rep *mad.REP) bool {
	c := m.find(from, rep.IDs)
	switch {
	case c == nil || !c.dialed || rep.LocalID == 0:
		return false
	case c.state == reqSent:
		c.ids.RemoteID, c.guid = rep.LocalID, rep.GUID
		c.Peer = Params{
			QPN: rep.QPN, PSN: rep.PSN, InitiatorDepth: rep.InitiatorDepth, ResponderDepth: rep.ResponderResources,
			RNRRetries: rep.RNRRetries, Data: rep.Data[:],
		}
		if m.byPeerQP[c.peerQP()] != nil {
			c.refuse(now, &mad.REJ{About: mad.AboutREP, Reason: mad.RejectStale}, &verbs.RejectError{Reason: verbs.RejectStale})
			m.evictStale(now, c.peerQP())
			return true
		}
		m.byPeerQP[c.peerQP()] = c
		c.establish()
	default:
		m.stats.Duplicates++
	}
	switch {
	case c.state != ended:
		m.send(c.Route, c.tid, &mad.RTU{IDs: c.ids})
	case c.refusal != nil:
		rej := *c.refusal
		rej.IDs, rej.About = swapped(rep.IDs), mad.AboutREP
		m.send(c.Route, c.tid, &rej)
	}
	return true
}

// Undeliverable reports that the network has returned a datagram which was sent
// by the route to, as ICMP does. If it was a REQ or a SIDR request, its handler
// hears cause; a DREQ is not repeated. b may be cut short, but proves nothing
// without the four bytes after the header.
func (m *Manager) Undeliverable(now time.Time, to Route, b []byte, cause error) {
	const proof = mad.HeaderSize + 4
	if len(b) < proof {
		return
	}
	// The transaction ID and our own ID are both hard to guess.
	quotes := func(x *exchange, route Route) bool {
		return x.message != nil && bytes.Equal(x.message[:proof], b[:proof]) && m.sameSource(to, route)
	}
	id := binary.BigEndian.Uint32(b[mad.HeaderSize:])
	if c := m.conns[id]; c != nil && quotes(&c.out, c.Route) {
		if c.state == repSent {
			cause = fmt.Errorf("%w: it vanished during the handshake", verbs.ErrPeerLost)
		}
		c.end(now, cause)
	} else if l := m.lookups[id]; l != nil && quotes(&l.out, l.route) {
		l.Cancel()
		l.done(Answer{}, cause)
	}
}

// An MTUError is the rejection of a request whose MTU is too large. It wraps a
// *verbs.RejectError.
type MTUError struct {
	// Asked and Supported are in bytes. Supported is 0 if the peer did not say.
	Asked, Supported int
}

func (e *MTUError) Error() string {
	text := fmt.Sprintf("connection refused: the peer does not support an MTU of %d bytes", e.Asked)
	if e.Supported != 0 {
		text += fmt.Sprintf(", only %d", e.Supported)
	}
	return text
}

func (e *MTUError) Unwrap() error { return &verbs.RejectError{Reason: mad.RejectMTU} }

func rejection(rej *mad.REJ, mtu int) error {
	if rej.Reason != mad.RejectMTU {
		return &verbs.RejectError{Reason: int(rej.Reason), Data: rej.Data[:]}
	}
	// We put the code in the high half of the byte, as a REQ has it, and take
	// it from either. Linux never sends this reason.
	err := &MTUError{Asked: mtu}
	if n := mad.MTU(cmp.Or(rej.Info[0]>>4, rej.Info[0])).Bytes(); rej.InfoLen > 0 && n < mtu {
		err.Supported = n
	}
	return err
}
