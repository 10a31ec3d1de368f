package cm

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
)

func kind(m mad.Message) string { return strings.TrimPrefix(fmt.Sprintf("%T", m), "*mad.") }

// Each scenario must end in the same way whatever happens to a few messages.
var scenarios = map[string]func(t *testing.T, w *world){
	"client closes":  func(t *testing.T, w *world) { session(t, w, 0, true, false) },
	"server closes":  func(t *testing.T, w *world) { session(t, w, 0, false, true) },
	"crossing DREQs": func(t *testing.T, w *world) { session(t, w, 0, true, true) },
	"slow acceptor":  func(t *testing.T, w *world) { session(t, w, 2*timers.GiveUp(), true, false) },
	"client closes at once": func(t *testing.T, w *world) {
		var server *side
		w.onRequest = func() {
			require.Nil(t, server, "a second request")
			server = w.accept(w.listener.Next())
		}
		client := w.dial()
		client.onUp = func() { w.after(0, func() { client.Close(w.now) }) }
		w.settle()
		client.expect(t, nil)
		server.expect(t, nil, verbs.ErrDisconnected)
	},
	"rejected": func(t *testing.T, w *world) {
		requests := 0
		w.onRequest = func() {
			requests++
			require.NoError(t, w.listener.Next().Reject(w.now, []byte("no")))
		}
		client := w.dial()
		w.settle()
		require.Equal(t, []error{&verbs.RejectError{Reason: 28, Data: padded("no", MaxRejectData)}}, client.heard)
		require.Equal(t, 1, requests)
	},
	"no listener": func(t *testing.T, w *world) {
		w.listener.Close(w.now)
		client := w.dial()
		w.settle()
		client.expect(t, verbs.ErrNoListener)
	},
	"client gives up": func(t *testing.T, w *world) {
		var servers []*side
		w.onRequest = func() {
			c := w.listener.Next()
			w.after(10*latency, func() {
				if c.Err() == nil {
					servers = append(servers, w.accept(c))
				}
			})
		}
		client := w.dial()
		w.after(5*latency, func() { client.Close(w.now) })
		w.settle()
		client.expect(t)
		require.LessOrEqual(t, len(servers), 1)
		for _, s := range servers {
			s.expect(t, verbs.ErrDisconnected)
		}
	},
	"resolution": func(t *testing.T, w *world) {
		_, err := w.server.Serve(serverAddr, func(Query) (Answer, bool) { return Answer{QPN: 5}, true })
		require.NoError(t, err)
		got := w.resolve(nil)
		w.settle()
		got.expect(t, nil)
		require.EqualValues(t, 5, got.QPN)
	},
}

func session(t *testing.T, w *world, acceptAfter time.Duration, clientCloses, serverCloses bool) {
	var server *side
	requests := 0
	w.onRequest = func() {
		requests++
		w.after(acceptAfter, func() { server = w.accept(w.listener.Next()) })
	}
	client := w.dial()
	w.run(acceptAfter + 2*timers.GiveUp())
	client.expect(t, nil)
	server.expect(t, nil)
	ends := map[*side]bool{client: clientCloses, server: serverCloses}
	for _, s := range []*side{client, server} {
		if ends[s] {
			s.Close(w.now)
		}
	}
	w.settle()
	require.Equal(t, 1, requests)
	for s, closed := range ends {
		if closed {
			s.expect(t, nil)
			require.ErrorIs(t, s.Err(), net.ErrClosed)
		} else {
			s.expect(t, nil, verbs.ErrDisconnected)
		}
	}
}

func TestEachMessageLostDuplicatedAndDelayed(t *testing.T) {
	faults := map[string][]time.Duration{
		"lost":                  nil,
		"duplicated":            {latency, latency},
		"duplicated late":       {latency, 3 * timers.ResponseTimeout},
		"duplicated after all":  {latency, 10 * time.Second},
		"delayed a little":      {3 * latency},
		"delayed past a repeat": {5 * timers.ResponseTimeout / 2},
		"delayed past the end":  {10 * time.Second},
	}
	kinds := map[string]bool{}
	for name, scenario := range scenarios {
		clean := newWorld(t)
		scenario(t, clean)
		for n, victim := range clean.sent {
			kinds[kind(victim)] = true
			for fault, delays := range faults {
				t.Run(fmt.Sprintf("%s/%d %s %s", name, n, kind(victim), fault), func(t *testing.T) {
					w := newWorld(t)
					w.fault = func(mad.Message) []time.Duration {
						if len(w.sent) == n+1 {
							return delays
						}
						return []time.Duration{latency}
					}
					scenario(t, w)
				})
			}
		}
	}
	assert.Len(t, kinds, 9, "kinds of message that were tried")
}

func TestRandomLossAndReordering(t *testing.T) {
	for name, scenario := range scenarios {
		t.Run(name, func(t *testing.T) {
			for seed := range uint64(200) {
				w, random := newWorld(t), rand.New(rand.NewPCG(seed, 0))
				w.fault = func(mad.Message) (delays []time.Duration) {
					for range [10]int{0, 1, 1, 1, 1, 1, 1, 1, 1, 2}[random.IntN(10)] {
						delays = append(delays, time.Duration(random.Int64N(int64(2*timers.ResponseTimeout))))
					}
					return delays
				}
				scenario(t, w)
			}
		})
	}
}

// TestEveryEventInEveryState holds the whole state table. An outcome is the
// messages sent, what the handler hears, and the state after; an event that is
// not listed for a state must do nothing.
func TestEveryEventInEveryState(t *testing.T) {
	names := []string{"reqSent", "reqReceived", "repSent", "established", "dreqSent", "ended"}
	dialed := func(w *world) *side { s, _ := w.connect(); return s }
	accepted := func(w *world) *side { _, s := w.connect(); return s }
	sent := func(w *world) *side { return w.dial() }
	received := func(w *world) *side { w.dial(); w.run(latency); return &side{Conn: w.listener.Next()} }
	replied := func(w *world) *side { return w.accept(received(w).Conn) }
	closed := func(reach func(*world) *side, wait time.Duration) func(*world) *side {
		return func(w *world) *side {
			s := reach(w)
			s.Close(w.now)
			w.run(wait)
			return s
		}
	}
	queued := func(w *world) *side { w.dial(); w.run(latency); return &side{Conn: oldest(&w.listener.backlog)} }
	after := func(reach func(*world) *side, event string) func(*world) *side {
		return func(w *world) *side {
			s := reach(w)
			w.fault = loseAll
			deliver(w, s, event, w.sent[0])
			return s
		}
	}
	type outcomes = map[string]string
	awaitingREP := outcomes{
		"REP": "RTU up established", "REJ": "down ended", "DREQ": "DREP", "timer": "REQ", "Close": "REJ ended",
		"returned": "down ended",
	}
	awaitingAnswer := outcomes{
		"REQ": "MRA", "REJ": "ended", "withdrawal": "ended", "DREQ": "DREP", "Accept": "REP repSent", "Reject": "REJ ended",
		"RejectMTU": "REJ ended", "Close": "REJ ended",
	}
	awaitingRTU := outcomes{
		"REQ": "REP", "REJ": "down ended", "withdrawal": "down ended", "RTU": "up established", "data": "up established",
		"DREQ": "DREP up down ended", "timer": "REP", "Close": "REJ ended", "returned": "down ended",
	}
	dialerDone, acceptorDone := outcomes{"DREQ": "DREP"}, outcomes{"REQ": "REJ", "DREQ": "DREP"}
	refused := outcomes{"REQ": "REJ", "RTU": "REJ", "DREQ": "DREP"}
	for name, row := range map[string]struct {
		reach func(*world) *side
		want  outcomes
	}{
		"request sent":         {sent, awaitingREP},
		"request acknowledged": {after(sent, "MRA"), awaitingREP},
		"request queued":       {queued, awaitingAnswer},
		"request received":     {received, awaitingAnswer},
		"reply sent":           {replied, awaitingRTU},
		"reply acknowledged":   {after(replied, "MRA"), awaitingRTU},
		"dialed": {dialed, outcomes{
			"REP": "RTU", "REJ": "down ended", "DREQ": "DREP down ended", "Close": "DREQ dreqSent",
		}},
		"accepted": {accepted, outcomes{
			"REJ": "down ended", "withdrawal": "down ended", "DREQ": "DREP down ended", "Close": "DREQ dreqSent",
		}},
		"dialed, closing": {closed(dialed, 0), outcomes{
			"REP": "RTU", "REJ": "ended", "DREQ": "DREP ended", "DREP": "ended", "timer": "DREQ", "returned": "ended",
		}},
		"accepted, closing": {closed(accepted, 0), outcomes{
			"REJ": "ended", "withdrawal": "ended", "DREQ": "DREP ended", "DREP": "ended", "timer": "DREQ", "returned": "ended",
		}},
		"dialed, time-wait":      {closed(dialed, time.Second), dialerDone},
		"accepted, time-wait":    {closed(accepted, time.Second), acceptorDone},
		"dialed, disconnected":   {after(dialed, "DREQ"), dialerDone},
		"accepted, disconnected": {after(accepted, "DREQ"), acceptorDone},
		"request refused":        {after(sent, "REJ"), dialerDone},
		"request withdrawn":      {after(received, "withdrawal"), acceptorDone},
		"request abandoned":      {closed(sent, 0), outcomes{"REP": "REJ", "DREQ": "DREP"}},
		"request rejected":       {closed(received, 0), refused},
		"reply abandoned":        {closed(replied, 0), refused},
	} {
		const events = "REQ MRA REJ withdrawal REP RTU DREQ DREP SIDRReq SIDRRep returned data timer Accept Reject RejectMTU Close"
		for event := range strings.FieldsSeq(events) {
			t.Run(name+"/"+event, func(t *testing.T) {
				w := newWorld(t)
				s := row.reach(w)
				want := row.want[event]
				// These are requests like any other, for a port where nothing listens.
				if event == "REQ" && s.dialed {
					want = "REJ"
				} else if event == "SIDRReq" {
					want = "SIDRRep"
				}
				req, before := w.sent[0], s.state
				w.fault, w.events, w.sent, s.heard = loseAll, nil, nil, nil
				deliver(w, s, event, req)

				var got []string
				for _, m := range w.sent {
					got = append(got, kind(m))
				}
				for _, err := range s.heard {
					got = append(got, map[bool]string{true: "up", false: "down"}[err == nil])
				}
				if s.state != before {
					got = append(got, names[s.state])
				}
				assert.Equal(t, want, strings.Join(got, " "))

				heard := len(s.heard)
				s.Close(w.now)
				peer := map[bool]*Manager{true: w.server, false: w.client}[s.dialed]
				for _, c := range peer.conns {
					c.Close(w.now)
				}
				w.settle()
				assert.Len(t, s.heard, heard, "the handler was called after Close")
			})
		}
	}
}

// deliver makes one event happen to s. Messages have the right identifiers.
func deliver(w *world, s *side, event string, req mad.Message) {
	ids := swapped(s.ids)
	if ids.LocalID == 0 {
		ids.LocalID = 99
	}
	about := map[bool]mad.Subject{true: mad.AboutREQ, false: mad.AboutREP}[s.dialed]
	for _, m := range []mad.Message{
		req, &mad.MRA{IDs: ids, About: about}, &mad.REJ{IDs: ids, About: about, Reason: mad.RejectApplication},
		&mad.REP{IDs: ids}, &mad.RTU{IDs: ids}, &mad.DREQ{IDs: ids, RemoteQPN: s.qpn}, &mad.DREP{IDs: ids},
		&mad.SIDRReq{RequestID: ids.LocalID}, &mad.SIDRRep{RequestID: ids.RemoteID},
	} {
		if kind(m) == event {
			s.m.Receive(w.now, s.Route, mad.Encode(s.tid, m))
		}
	}
	switch event {
	case "withdrawal": // by a requester that has not learned our ID
		rej := &mad.REJ{IDs: mad.IDs{LocalID: ids.LocalID}, About: mad.AboutOther, Reason: mad.RejectTimeout, InfoLen: 8}
		binary.BigEndian.PutUint64(rej.Info[:], s.guid)
		s.m.Receive(w.now, s.Route, mad.Encode(s.tid, rej))
	case "returned": // by the network: what s is repeating, or else the request
		b := s.out.message
		if b == nil {
			b = mad.Encode(s.tid, req)
		}
		s.m.Undeliverable(w.now, s.Route, b, verbs.ErrUnreachable)
	case "data":
		s.Establish()
	case "timer":
		w.now = w.now.Add(timers.ResponseTimeout)
		s.m.Advance(w.now)
	case "Accept":
		pending := s.state == reqReceived
		require.Equal(w.t, pending, s.Accept(w.now, Params{}, timers, s.handle) == nil)
	case "Reject":
		require.NoError(w.t, s.Reject(w.now, nil))
	case "RejectMTU":
		s.RejectMTU(w.now, 256)
	case "Close":
		s.Close(w.now)
	}
}

// FuzzReceive runs a program of calls, waits and datagrams. Each datagram is one
// that was really sent, with a byte changed, so that it reaches a connection.
func FuzzReceive(f *testing.F) {
	f.Add([]byte{0, 0, 0, 0, 1, 1, 0, 0, 2, 0, 0, 0, 1, 9, 0, 0, 3, 0, 0, 0, 5, 0, 24, 1, 6, 1, 17, 6})
	f.Add([]byte{0, 0, 0, 0, 1, 1, 0, 0, 4, 0, 0, 0, 7, 0, 0, 0, 5, 1, 17, 7, 1, 200, 0, 0})
	f.Fuzz(func(t *testing.T, program []byte) {
		w := newWorld(t)
		sides := []*side{w.dial()}
		for program = program[:min(len(program), 400)]; len(program) >= 4; program = program[4:] {
			op, n := program[0]%8, int(program[1])
			switch op {
			case 0:
				sides = append(sides, w.dial())
			case 1:
				w.run(time.Duration(n*n) * latency)
			case 2:
				if c := w.listener.Next(); c != nil {
					sides = append(sides, w.accept(c))
				}
			case 3:
				sides[n%len(sides)].Close(w.now)
			case 4:
				w.resolve(nil)
			case 5, 6:
				b := mad.Encode(0, w.sent[n%len(w.sent)])
				b[program[2]] ^= program[3]
				if op == 5 {
					w.server.Receive(w.now, inward, b)
				} else {
					w.client.Receive(w.now, outward, b)
				}
			case 7:
				sides[n%len(sides)].Establish()
			}
		}
		for _, s := range sides {
			require.True(t, len(s.heard) < 2 || len(s.heard) == 2 && s.heard[0] == nil && s.heard[1] != nil, "heard %v", s.heard)
			s.Close(w.now)
		}
		w.settle()
	})
}
