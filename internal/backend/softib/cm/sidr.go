package cm

import (
	"net/netip"
	"time"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/qos"
)

// DatagramQKey is the queue key (Q_Key) that every datagram must carry. Linux accepts
// no other for a datagram service.
const DatagramQKey = 0x01234567

// A Query asks, by service ID resolution (SIDR), for the datagram queue pair at
// an address and port. Local always means this port, in a Query that is sent and in
// one that is received.
type Query struct {
	Local, Remote netip.AddrPort
	Route         Route
	// Data is the private data. It arrives padded with zeros.
	Data []byte
}

// An Answer is the reply to a Query.
type Answer struct {
	QPN, QKey uint32
	// Data is the private data. It is truncated to MaxAnswerData, and arrives padded with zeros.
	Data []byte
}

// A Service answers the queries for one address and port.
type Service struct {
	m      *Manager
	addr   netip.AddrPort
	answer func(Query) (Answer, bool)
}

// Serve calls answer to accept or refuse each query for addr. Its ports are separate
// from Listen's, as UDP's are from TCP's. Port 0 picks a free port. No state is kept
// about a query, so answer is called again for a retransmitted one.
func (m *Manager) Serve(addr netip.AddrPort, answer func(Query) (a Answer, accept bool)) (*Service, error) {
	addr, err := m.bind(addr, func(a netip.AddrPort) bool { return m.services[bindKey(a)] != nil })
	if err != nil {
		return nil, err
	}
	s := &Service{m: m, addr: addr, answer: answer}
	m.services[bindKey(addr)] = s
	return s, nil
}

// Addr returns the address and port that are bound.
func (s *Service) Addr() netip.AddrPort { return s.addr }

// Close frees the port.
func (s *Service) Close() { deleteIfEqual(s.m.services, bindKey(s.addr), s) }

func (m *Manager) onSIDRReq(from Route, tid uint64, req *mad.SIDRReq) {
	m.stats.Resolutions++
	rep := &mad.SIDRRep{RequestID: req.RequestID, Service: req.Service, Status: mad.SIDRRejected}
	addrs, reason := m.parseRequestAddrs(from, mad.SpaceUDP, req.Service, req.Data[:])
	s := m.services[addrs.local]
	switch {
	case reason == mad.RejectApplication: // The addresses are invalid, so the status stays as it is.
	case s == nil:
		rep.Status = mad.SIDRNoListener
	default:
		query := Query{Local: s.addr, Remote: addrs.remote, Route: from, Data: req.Data[mad.IPHeaderSize:]}
		a, accept := s.answer(query)
		copy(rep.Data[:], a.Data)
		if accept {
			rep.Status = mad.SIDRSuccess
			rep.QPN = a.QPN
			rep.QKey = a.QKey
		}
	}
	m.send(from, tid, rep)
}

// A Lookup is a Query that awaits its answer.
type Lookup struct {
	m       *Manager
	id      uint32
	route   Route
	pending exchange
	done    func(Answer, error)
}

// Resolve sends a query. Unless it is cancelled, done is called once, later,
// with the answer, a *verbs.RejectError, or an error that wraps
// verbs.ErrUnreachable.
func (m *Manager) Resolve(now time.Time, q Query, timers qos.CMTimers, done func(Answer, error)) (*Lookup, error) {
	if err := checkRequest(q.Local, q.Remote, q.Data, MaxResolveData); err != nil {
		return nil, err
	}
	l := &Lookup{m: m, id: m.newID(), route: q.Route, done: done}
	l.pending.Owner = func(now time.Time) {
		if err := m.retransmit(now, &l.pending, l.route); err != nil {
			l.Cancel()
			done(Answer{}, err)
		}
	}
	m.lookups[l.id] = l
	req := &mad.SIDRReq{RequestID: l.id, PKey: q.Route.pkey(), Service: mad.SpaceUDP.Service(q.Remote.Port())}
	putRequestData(req.Data[:], q.Local, q.Remote, q.Data)
	m.startExchange(now, &l.pending, l.route, mad.Encode(m.cfg.Rand(), req), withDefaults(timers))
	return l, nil
}

// Cancel abandons the lookup, if it has not ended.
func (l *Lookup) Cancel() {
	deleteIfEqual(l.m.lookups, l.id, l)
	l.m.stopExchange(&l.pending)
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
