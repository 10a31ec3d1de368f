package cm

import (
	"cmp"
	"fmt"
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/qos"
)

// defaultHopLimit is for a RoCE route that sets none.
const defaultHopLimit = 64

// A Dial describes a connection to ask for.
type Dial struct {
	// Local and Remote must be of one family. A local port of 0 picks a free one.
	Local, Remote netip.AddrPort
	Route         Route
	// MTU is rounded down to a size that a REQ can express.
	MTU int
	// Rate is a PathRecord's code for the path's rate, or zero.
	Rate uint8
	// Timers govern the REQ and later the DREQ. Zero fields have defaults.
	Timers qos.CMTimers
	Params Params
}

// Connect sends a REQ. It does not call h before it returns.
func (m *Manager) Connect(now time.Time, d Dial, h Handler) (*Conn, error) {
	if err := checkRequest(d.Local, d.Remote, d.Params.Data, MaxConnectData); err != nil {
		return nil, err
	}
	mtu := mad.MTUWithin(d.MTU)
	if mtu == 0 {
		return nil, fmt.Errorf("an MTU of %d bytes is below the least, %d", d.MTU, mad.MTU256.Bytes())
	}
	local, err := m.bind(d.Local, func(a netip.AddrPort) bool { return m.byAddrs[addrPair{a, d.Remote}] != nil })
	if err != nil {
		return nil, err
	}
	c := m.newConn(reqSent)
	c.Local, c.Remote = local, d.Remote
	c.Route = d.Route
	c.MTU = mtu.Bytes()
	c.active = true
	c.tid = m.cfg.Rand()
	c.qpn = d.Params.QPN
	c.timers = withDefaults(d.Timers)
	c.handler = h
	m.byAddrs[addrPair{local, d.Remote}] = c

	timeout := qos.Exponent(c.timers.ResponseTimeout)
	req := &mad.REQ{
		LocalID:            c.ids.LocalID,
		Service:            mad.SpaceTCP.Service(d.Remote.Port()),
		GUID:               m.cfg.GUID,
		QPN:                d.Params.QPN,
		PSN:                d.Params.PSN,
		QKey:               d.Params.QKey,
		ResponderResources: d.Params.ResponderDepth,
		InitiatorDepth:     d.Params.InitiatorDepth,
		RemoteTimeout:      timeout,
		LocalTimeout:       timeout,
		MaxRetries:         uint8(c.timers.Retries),
		Retries:            d.Params.Retries,
		RNRRetries:         d.Params.RNRRetries,
		PKey:               d.Route.pkey(),
		MTU:                mtu,
		// No driver acts on this bit. It tells an rdmaconn listener on a device that a
		// rejection of the MTU will be understood.
		FlowControl: true,
		Primary:     m.primaryPath(&d),
	}
	putRequestData(req.Data[:], local, d.Remote, d.Params.Data)
	m.startExchange(now, &c.pending, d.Route, mad.Encode(c.tid, req), c.timers)
	return c, nil
}

// primaryPath returns the route of d in the form that a REQ carries.
func (m *Manager) primaryPath(d *Dial) mad.Path {
	r := &d.Route
	path := mad.Path{
		LocalLID:     r.LocalLID,
		RemoteLID:    r.RemoteLID,
		LocalGID:     r.Local,
		RemoteGID:    r.Remote,
		FlowLabel:    r.FlowLabel,
		Rate:         d.Rate,
		TrafficClass: r.TrafficClass,
		HopLimit:     r.HopLimit,
		ServiceLevel: r.ServiceLevel,
		SubnetLocal:  m.cfg.InfiniBand && r.HopLimit <= 1,
		AckTimeout:   d.Params.AckTimeout,
	}
	if !m.cfg.InfiniBand {
		path.LocalLID, path.RemoteLID = mad.PermissiveLID, mad.PermissiveLID
		path.HopLimit = cmp.Or(r.HopLimit, defaultHopLimit)
	}
	return path
}

func (m *Manager) onREP(now time.Time, from Route, rep *mad.REP) bool {
	c := m.findConn(from, rep.IDs)
	switch {
	case c == nil || !c.active || rep.LocalID == 0:
		return false
	case c.state == reqSent:
		c.ids.RemoteID = rep.LocalID
		c.peerGUID = rep.GUID
		c.PeerSourcePort = from.SourcePort
		c.Peer = Params{
			QPN:            rep.QPN,
			PSN:            rep.PSN,
			QKey:           rep.QKey,
			InitiatorDepth: rep.InitiatorDepth,
			ResponderDepth: rep.ResponderResources,
			RNRRetries:     rep.RNRRetries,
			Data:           rep.Data[:],
		}
		if m.byPeerQP[c.peerQP()] != nil {
			rej := &mad.REJ{About: mad.AboutREP, Reason: mad.RejectStale}
			c.endWithREJ(now, rej, &verbs.RejectError{Reason: verbs.RejectStale})
			m.evictStale(now, c.peerQP())
			return true
		}
		m.byPeerQP[c.peerQP()] = c
		c.establish()
	default:
		m.stats.Duplicates++
	}

	// A duplicate REP is answered too, because the first answer may have been lost.
	switch {
	case c.state != ended:
		m.send(c.Route, c.tid, &mad.RTU{IDs: c.ids})
	case c.sentREJ != nil:
		rej := *c.sentREJ
		rej.IDs = swapIDs(rep.IDs)
		rej.About = mad.AboutREP
		m.send(c.Route, c.tid, &rej)
	}
	return true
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

// rejectError returns the error for a REJ that answers a REQ for the given MTU.
func rejectError(rej *mad.REJ, mtu int) error {
	// A listener on a device cannot choose the reason, so it uses the private data.
	named, _ := verbs.ParseMTUData(rej.Data[:])
	if supported := mad.MTUWithin(named).Bytes(); supported > 0 && supported < mtu {
		return &MTUError{Asked: mtu, Supported: supported}
	}
	if rej.Reason != mad.RejectMTU {
		return &verbs.RejectError{Reason: int(rej.Reason), Data: rej.Data[:]}
	}
	// This package sends the MTU's code in the high half of the byte, where a REQ has
	// it, and accepts it in either half. Linux never sends this reason.
	err := &MTUError{Asked: mtu}
	supported := mad.MTU(cmp.Or(rej.Info[0]>>4, rej.Info[0])).Bytes()
	if rej.InfoLen > 0 && supported < mtu {
		err.Supported = supported
	}
	return err
}
