package cm

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/qos"
)

var (
	clientAddr = netip.MustParseAddr("192.0.2.1")
	serverAddr = netip.MustParseAddrPort("192.0.2.2:7471")
	outward    = Route{Local: clientAddr, Remote: serverAddr.Addr()}
	inward     = Route{Local: serverAddr.Addr(), Remote: clientAddr}
	timers     = qos.CMTimers{ResponseTimeout: qos.Timeout(14), Retries: 15}
)

const latency = time.Millisecond

// A testNet is two managers, a wire between them and a virtual clock.
type testNet struct {
	t              testing.TB
	now            time.Time
	client, server *Manager
	listener       *Listener
	onRequest      func()
	// fault gives the delay of each copy of a message. It may be nil.
	fault  func(mad.Message) []time.Duration
	sent   []mad.Message
	events []event
	qpn    uint32
}

type event struct {
	when time.Time
	run  func()
}

func newTestNet(t testing.TB, options ...func(*Config)) *testNet {
	w := &testNet{t: t, now: time.Unix(1, 0), onRequest: func() {}}
	random := rand.New(rand.NewPCG(1, 2))
	manager := func(peer **Manager) *Manager {
		cfg := Config{Rand: random.Uint64, Send: func(r Route, b []byte) { w.send(*peer, r, b) }}
		for _, option := range options {
			option(&cfg)
		}
		return New(cfg)
	}
	w.client, w.server = manager(&w.server), manager(&w.client)
	var err error
	w.listener, err = w.server.Listen(serverAddr, 0, func() { w.onRequest() })
	require.NoError(t, err)
	return w
}

func (w *testNet) send(to *Manager, r Route, b []byte) {
	_, msg, err := mad.Decode(b)
	require.NoError(w.t, err)
	w.sent = append(w.sent, msg)
	delays := []time.Duration{latency}
	if w.fault != nil {
		delays = w.fault(msg)
	}
	from := Route{Local: r.Remote, Remote: r.Local}
	if to.cfg.InfiniBand {
		from = Route{LocalLID: r.RemoteLID, RemoteLID: r.LocalLID, ServiceLevel: r.ServiceLevel}
	}
	for _, d := range delays {
		w.after(d, func() { to.Receive(w.now, from, b) })
	}
}

func loseAll(mad.Message) []time.Duration { return nil }

func (w *testNet) after(d time.Duration, run func()) {
	when := w.now.Add(d)
	i := len(w.events)
	for i > 0 && w.events[i-1].when.After(when) {
		i--
	}
	w.events = slices.Insert(w.events, i, event{when, run})
}

// run lets d pass.
func (w *testNet) run(d time.Duration) {
	end := w.now.Add(d)
	for {
		w.now = end
		if len(w.events) > 0 && w.events[0].when.Before(w.now) {
			w.now = w.events[0].when
		}
		for _, m := range []*Manager{w.client, w.server} {
			if due := m.Deadline(); !due.IsZero() && due.Before(w.now) {
				w.now = due
			}
		}
		w.client.Advance(w.now)
		w.server.Advance(w.now)
		if len(w.events) > 0 && !w.events[0].when.After(w.now) {
			next := w.events[0]
			w.events = w.events[1:]
			next.run()
		} else if w.now.Equal(end) {
			return
		}
	}
}

// drain lets every timer run out, and checks that nothing is left.
func (w *testNet) drain() {
	w.t.Helper()
	w.run(10 * time.Minute)
	for _, m := range []*Manager{w.client, w.server} {
		require.Equal(w.t, [8]int{}, [8]int{
			len(m.conns), len(m.requests), len(m.byPeerQP), len(m.byAddrs), len(m.lookups), m.timers.Len(), m.Closing(), m.timeWait.Len(),
		}, "entries left in the tables")
	}
}

func (w *testNet) last() mad.Message { return w.sent[len(w.sent)-1] }

// A side is a connection and the arguments of the calls to its handler.
type side struct {
	*Conn
	events        []error
	onEstablished func()
}

func (s *side) handle(err error) {
	s.events = append(s.events, err)
	if err == nil && s.onEstablished != nil {
		s.onEstablished()
	}
}

// expect checks the arguments of all the calls to the handler.
func (s *side) expect(t testing.TB, want ...error) {
	t.Helper()
	require.Len(t, s.events, len(want), "the handler got %v", s.events)
	for i, err := range want {
		require.ErrorIs(t, s.events[i], err)
	}
}

func (w *testNet) dial(edits ...func(*Dial)) *side {
	w.qpn++
	d := Dial{Local: netip.AddrPortFrom(clientAddr, 0), Remote: serverAddr, Route: outward, MTU: 4096, Timers: timers, Params: Params{QPN: w.qpn}}
	for _, edit := range edits {
		edit(&d)
	}
	s := new(side)
	var err error
	s.Conn, err = w.client.Connect(w.now, d, s.handle)
	require.NoError(w.t, err)
	return s
}

func (w *testNet) accept(c *Conn) *side {
	w.qpn++
	s := &side{Conn: c}
	require.NoError(w.t, c.Accept(w.now, Params{QPN: w.qpn}, timers, s.handle))
	return s
}

func (w *testNet) connect(edits ...func(*Dial)) (client, server *side) {
	client = w.dial(edits...)
	w.run(latency)
	server = w.accept(w.listener.Next())
	w.run(2 * latency)
	client.expect(w.t, nil)
	server.expect(w.t, nil)
	return client, server
}

// request returns a valid REQ from the client's address.
func request(id uint32) *mad.REQ {
	req := &mad.REQ{
		LocalID: id, GUID: 7, QPN: id, Service: mad.SpaceTCP.Service(serverAddr.Port()), MTU: mad.MTU1024,
		Primary: mad.Path{LocalGID: clientAddr, RemoteGID: serverAddr.Addr()},
	}
	putRequestData(req.Data[:], netip.AddrPortFrom(clientAddr, 1), serverAddr, nil)
	return req
}

func padded(text string, n int) []byte { return append([]byte(text), make([]byte, n-len(text))...) }

type resolution struct {
	*Lookup
	Answer
	side
}

func (w *testNet) resolve(data []byte) *resolution {
	r := new(resolution)
	var err error
	q := Query{Local: netip.AddrPortFrom(clientAddr, 9), Remote: serverAddr, Route: outward, Data: data}
	r.Lookup, err = w.client.Resolve(w.now, q, timers, func(a Answer, err error) { r.Answer = a; r.handle(err) })
	require.NoError(w.t, err)
	return r
}

func kind(m mad.Message) string { return strings.TrimPrefix(fmt.Sprintf("%T", m), "*mad.") }
