package cm

import (
	"encoding/binary"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
)

// TestEveryEventInEveryState holds the whole state table. An outcome is the
// messages sent, the calls to the handler, and the state after; an event that is
// not listed for a state must do nothing.
func TestEveryEventInEveryState(t *testing.T) {
	names := []string{"reqSent", "reqReceived", "repSent", "established", "dreqSent", "ended"}
	dialed := func(w *testNet) *side { s, _ := w.connect(); return s }
	accepted := func(w *testNet) *side { _, s := w.connect(); return s }
	sent := func(w *testNet) *side { return w.dial() }
	received := func(w *testNet) *side { w.dial(); w.run(latency); return &side{Conn: w.listener.Next()} }
	replied := func(w *testNet) *side { return w.accept(received(w).Conn) }
	closed := func(reach func(*testNet) *side, wait time.Duration) func(*testNet) *side {
		return func(w *testNet) *side {
			s := reach(w)
			s.Close(w.now)
			w.run(wait)
			return s
		}
	}
	queued := func(w *testNet) *side { w.dial(); w.run(latency); return &side{Conn: oldest(&w.listener.backlog)} }
	after := func(reach func(*testNet) *side, event string) func(*testNet) *side {
		return func(w *testNet) *side {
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
		reach func(*testNet) *side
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
				w := newTestNet(t)
				s := row.reach(w)
				want := row.want[event]
				// These are requests like any other, for a port where nothing listens.
				if event == "REQ" && s.active {
					want = "REJ"
				} else if event == "SIDRReq" {
					want = "SIDRRep"
				}
				req, before := w.sent[0], s.state
				w.fault = loseAll
				w.events, w.sent, s.events = nil, nil, nil
				deliver(w, s, event, req)

				var got []string
				for _, m := range w.sent {
					got = append(got, kind(m))
				}
				for _, err := range s.events {
					got = append(got, map[bool]string{true: "up", false: "down"}[err == nil])
				}
				if s.state != before {
					got = append(got, names[s.state])
				}
				assert.Equal(t, want, strings.Join(got, " "))

				calls := len(s.events)
				s.Close(w.now)
				peer := map[bool]*Manager{true: w.server, false: w.client}[s.active]
				for _, c := range peer.conns {
					c.Close(w.now)
				}
				w.drain()
				assert.Len(t, s.events, calls, "the handler was called after Close")
			})
		}
	}
}

// deliver makes one event happen to s. Messages have the right identifiers.
func deliver(w *testNet, s *side, event string, req mad.Message) {
	ids := swapIDs(s.ids)
	if ids.LocalID == 0 {
		ids.LocalID = 99
	}
	about := map[bool]mad.Subject{true: mad.AboutREQ, false: mad.AboutREP}[s.active]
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
		binary.BigEndian.PutUint64(rej.Info[:], s.peerGUID)
		s.m.Receive(w.now, s.Route, mad.Encode(s.tid, rej))
	case "returned": // by the network: what s is retransmitting, or else the request
		b := s.pending.message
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
