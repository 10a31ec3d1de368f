package cm

import (
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/qos"
)

// DatagramQKey is the Q_Key that Linux insists on for a datagram service.
const DatagramQKey = 0x01234567

// A Query asks, by service ID resolution (SIDR), for the datagram queue pair at
// an address and port. Local, Remote and Route are as the end that holds the
// Query sees them.
type Query struct {
	Local, Remote netip.AddrPort
	Route         Route
	// Data is the private data. It arrives padded with zeros.
	Data []byte
}

// An Answer is the reply to a Query.
type Answer struct {
	QPN, QKey uint32
	// Data is the private data. It is cut to MaxAnswerData, and arrives padded.
	Data []byte
}

// A Service answers the queries for one address and port.
type Service struct {
	m      *Manager
	addr   netip.AddrPort
	answer func(Query) (Answer, bool)
}

// Serve has answer accept or refuse each query for addr, in a port space apart
// from Listen's. Port 0 picks a free port. Nothing is kept about a query, so a
// repeated one is put to answer again.
func (m *Manager) Serve(addr netip.AddrPort, answer func(Query) (a Answer, accept bool)) (*Service, error) {
	addr, err := m.bind(addr, func(a netip.AddrPort) bool { return m.services[barePort(a)] != nil })
	if err != nil {
		return nil, err
	}
	s := &Service{m: m, addr: addr, answer: answer}
	m.services[barePort(addr)] = s
	return s, nil
}

// Addr returns the address and port that are bound.
func (s *Service) Addr() netip.AddrPort { return s.addr }

// Close frees the port.
func (s *Service) Close() { drop(s.m.services, barePort(s.addr), s) }

func (m *Manager) onSIDRReq(from Route, tid uint64, req *mad.SIDRReq) {
	m.stats.Resolutions++
	rep := &mad.SIDRRep{RequestID: req.RequestID, Service: req.Service, Status: mad.SIDRRejected}
	local, remote, reason := m.ends(from, mad.SpaceUDP, req.Service, req.Data[:])
	switch s := m.services[local]; {
	case reason == mad.RejectApplication:
	case s == nil:
		rep.Status = mad.SIDRNoListener
	default:
		a, accept := s.answer(Query{Local: s.addr, Remote: remote, Route: from, Data: req.Data[mad.IPHeaderSize:]})
		copy(rep.Data[:], a.Data)
		if accept {
			rep.Status, rep.QPN, rep.QKey = mad.SIDRSuccess, a.QPN, a.QKey
		}
	}
	m.send(from, tid, rep)
}

// A Lookup is a Query that awaits its answer.
type Lookup struct {
	m     *Manager
	id    uint32
	route Route
	out   exchange
	done  func(Answer, error)
}

// Resolve sends a query. Unless it is cancelled, done is called once, later,
// with the answer, a *verbs.RejectError, or an error that wraps
// verbs.ErrUnreachable.
func (m *Manager) Resolve(now time.Time, q Query, timers qos.CMTimers, done func(Answer, error)) (*Lookup, error) {
	if err := checkRequest(q.Local, q.Remote, q.Data, MaxResolveData); err != nil {
		return nil, err
	}
	l := &Lookup{m: m, id: m.newID(), route: q.Route, done: done}
	l.out.Owner = func(now time.Time) {
		if err := m.repeat(now, &l.out, l.route); err != nil {
			l.Cancel()
			done(Answer{}, err)
		}
	}
	m.lookups[l.id] = l
	req := &mad.SIDRReq{RequestID: l.id, PKey: q.Route.pkey(), Service: mad.SpaceUDP.Service(q.Remote.Port())}
	putRequestData(req.Data[:], q.Local, q.Remote, q.Data)
	m.begin(now, &l.out, l.route, mad.Encode(m.cfg.Rand(), req), withDefaults(timers))
	return l, nil
}

// Cancel abandons the lookup, if it has not ended.
func (l *Lookup) Cancel() {
	drop(l.m.lookups, l.id, l)
	l.m.finish(&l.out)
}

func (m *Manager) onSIDRRep(from Route, rep *mad.SIDRRep) bool {
	l := m.lookups[rep.RequestID]
	if l == nil || !m.sameSource(from, l.route) {
		return false
	}
	l.Cancel()
	switch rep.Status {
	case mad.SIDRSuccess:
		l.done(Answer{QPN: rep.QPN, QKey: rep.QKey, Data: rep.Data[:]}, nil)
	case mad.SIDRNoListener:
		l.done(Answer{}, &verbs.RejectError{Reason: verbs.RejectNoListener})
	default:
		l.done(Answer{}, &verbs.RejectError{Reason: verbs.RejectApplication, Data: rep.Data[:]})
	}
	return true
}
