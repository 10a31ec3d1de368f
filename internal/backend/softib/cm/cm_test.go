package cm

import (
	"fmt"
	"net/netip"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestHandshakeCarriesParameters(t *testing.T) {
	w := newWorld(t)
	asked := Params{QPN: 10, PSN: 11, InitiatorDepth: 1, ResponderDepth: 2, RNRRetries: 3, Retries: 4, AckTimeout: 5, Data: padded("hello", MaxConnectData)}
	given := Params{QPN: 20, PSN: 21, InitiatorDepth: 2, ResponderDepth: 1, RNRRetries: 6, Data: padded("welcome", MaxAcceptData)}
	client := w.dial(func(d *Dial) { d.Params, d.MTU, d.Route.TrafficClass, d.Route.FlowLabel = asked, 1404, 72, 0xabcde })
	client.onUp = func() { assert.IsType(t, &mad.REP{}, w.last(), "the RTU must wait for the handler") }
	assert.Equal(t, mad.Path{
		LocalLID: 0xffff, RemoteLID: 0xffff, LocalGID: clientAddr, RemoteGID: serverAddr.Addr(),
		FlowLabel: 0xabcde, TrafficClass: 72, HopLimit: 64, AckTimeout: 5,
	}, w.last().(*mad.REQ).Primary)
	w.run(latency)

	server := &side{Conn: w.listener.Next()}
	assert.Equal(t, asked, server.Peer)
	assert.Equal(t, []netip.AddrPort{serverAddr, client.Local}, []netip.AddrPort{server.Local, server.Remote})
	assert.Equal(t, Route{Local: serverAddr.Addr(), Remote: clientAddr, TrafficClass: 72, FlowLabel: 0xabcde, PKey: 0xffff}, server.Route)
	assert.Equal(t, []int{1024, 1024}, []int{client.MTU, server.MTU})
	require.NoError(t, server.Accept(w.now, given, timers, server.handle))
	w.run(2 * latency)
	assert.Equal(t, given, client.Peer)
	assert.Equal(t, []uint64{w.server.cfg.GUID, w.client.cfg.GUID}, []uint64{client.PeerGUID(), server.PeerGUID()})
	server.expect(t, nil)
	assert.Zero(t, w.client.Deadline(), "an open connection has no timer")

	client.Farewell = []byte("bye")
	client.Close(w.now)
	w.run(latency)
	assert.Equal(t, padded("bye", 220), server.PeerFarewell)
}

func TestInfiniBandRouteIsTurnedRound(t *testing.T) {
	w := newWorld(t, func(c *Config) { c.InfiniBand = true })
	a, b := netip.MustParseAddr("fe80::a"), netip.MustParseAddr("fe80::b")
	client, server := w.connect(func(d *Dial) { d.Route = Route{Local: a, Remote: b, LocalLID: 5, RemoteLID: 10, ServiceLevel: 3} })
	assert.True(t, w.sent[0].(*mad.REQ).Primary.SubnetLocal)
	assert.Equal(t, Route{Local: b, Remote: a, LocalLID: 10, RemoteLID: 5, ServiceLevel: 3, PKey: 0xffff}, server.Route)
	assert.Equal(t, client.Local, server.Remote)

	req := request(1)
	req.Primary = mad.Path{LocalGID: a, RemoteGID: b, LocalLID: mad.PermissiveLID, RemoteLID: mad.PermissiveLID}
	w.server.Receive(w.now, Route{LocalLID: 11, RemoteLID: 6, ServiceLevel: 2}, mad.Encode(1, req))
	assert.Equal(t, Route{Local: b, Remote: a, LocalLID: 11, RemoteLID: 6, ServiceLevel: 2}, w.listener.Next().Route)
}

func TestLinkLocalAddressesKeepTheirZone(t *testing.T) {
	w := newWorld(t)
	a, b := netip.MustParseAddrPort("[fe80::a%eth0]:1"), netip.MustParseAddrPort("[fe80::b%eth0]:2")
	var err error
	w.listener, err = w.server.Listen(b, 0, func() {})
	require.NoError(t, err)
	_, server := w.connect(func(d *Dial) { d.Local, d.Remote, d.Route = a, b, Route{Local: a.Addr(), Remote: b.Addr()} })
	assert.Equal(t, []netip.AddrPort{b, a}, []netip.AddrPort{server.Local, server.Remote})
}

func TestSilenceEndsEachExchangeOnTime(t *testing.T) {
	for name, start := range map[string]func(w *world) *side{
		"REQ": func(w *world) *side { w.fault = loseAll; return w.dial() },
		"REP": func(w *world) *side {
			w.dial()
			w.run(latency)
			w.fault, w.sent = loseAll, nil
			return w.accept(w.listener.Next())
		},
	} {
		w := newWorld(t)
		s := start(w)
		w.run(timers.GiveUp() - 1)
		s.expect(t)
		assert.EqualValues(t, timers.Retries, s.m.Stats().Retransmitted, name)
		w.run(1)
		s.expect(t, verbs.ErrUnreachable)
		assert.EqualValues(t, mad.RejectTimeout, w.last().(*mad.REJ).Reason, name)
		w.settle()
	}

	w := newWorld(t)
	client, _ := w.connect()
	w.fault = loseAll
	client.Close(w.now)
	w.run(timers.GiveUp() - 1)
	assert.Equal(t, 1, w.client.Closing())
	w.run(1)
	assert.Zero(t, w.client.Closing())

	client = w.dial(func(d *Dial) { d.Timers.Retries = -1 })
	w.run(timers.ResponseTimeout)
	client.expect(t, verbs.ErrUnreachable)
}

func TestAnInsistentDREQOutlastsItsRetries(t *testing.T) {
	for _, answered := range []bool{true, false} {
		w, insist := newWorld(t), true
		client, server := w.connect()
		w.fault, w.sent, client.Insist = loseAll, nil, func() bool { return insist }
		client.Close(w.now)
		w.run(timers.GiveUp() + 100*insistInterval)
		assert.InDelta(t, timers.Retries+100, len(w.sent), 5)
		if answered {
			w.fault = nil
		} else {
			insist = false
		}
		w.run(insistInterval + 2*latency)
		assert.Zero(t, w.client.Closing())
		assert.Equal(t, answered, server.Err() != nil)
	}
}

func TestMRAsCannotHoldARequesterForEver(t *testing.T) {
	w := newWorld(t)
	client := w.dial()
	w.client.Receive(w.now, outward, mad.Encode(0, &mad.MRA{IDs: swapped(client.ids), ServiceTimeout: 31}))
	w.run(qos.Timeout(serviceTimeout) - 1)
	client.expect(t)
	w.run(timers.ResponseTimeout)
	client.expect(t, verbs.ErrUnreachable)
	assert.Zero(t, w.listener.Len(), "the request was withdrawn")
}

func TestRequestsLeaveTheBacklog(t *testing.T) {
	w := newWorld(t)
	client := w.dial()
	w.run(latency)
	taken := w.listener.Next()
	client.Close(w.now)
	w.run(latency)
	require.ErrorIs(t, taken.Accept(w.now, Params{}, timers, nil), verbs.ErrDisconnected)

	w.server.Receive(w.now, inward, mad.Encode(1, request(1)))
	w.run(backlogLife - 1)
	assert.Equal(t, 1, w.listener.Len())
	w.run(1)
	assert.Zero(t, w.listener.Len(), "its sender fell silent")

	first, second := w.dial(), w.dial()
	w.run(latency)
	taken = w.listener.Next()
	w.listener.Close(w.now)
	w.accept(taken)
	w.run(latency)
	first.expect(t, nil)
	second.expect(t, verbs.ErrNoListener)
}

func TestStaleConnections(t *testing.T) {
	t.Run("REQ", func(t *testing.T) {
		w := newWorld(t)
		client, server := w.connect()
		w.client = New(w.client.cfg)
		again := w.dial(func(d *Dial) { d.Params.QPN = client.qpn })
		w.run(3 * latency)
		require.True(t, verbs.Retryable(again.Err()), again.Err())
		server.expect(t, nil, verbs.ErrPeerLost)
		assert.Zero(t, w.server.Closing(), "an unknown DREQ is answered")
		w.connect(func(d *Dial) { d.Params.QPN = client.qpn })
	})
	t.Run("REP", func(t *testing.T) {
		w := newWorld(t)
		client, server := w.connect()
		w.server = New(w.server.cfg)
		l, err := w.server.Listen(serverAddr, 0, func() {})
		require.NoError(t, err)
		again := w.dial()
		w.run(latency)
		w.qpn = server.qpn - 1
		accepted := w.accept(l.Next())
		w.settle()
		require.True(t, verbs.Retryable(again.Err()), again.Err())
		client.expect(t, nil, verbs.ErrPeerLost)
		accepted.expect(t, verbs.ErrDisconnected)
	})
	t.Run("reused ID", func(t *testing.T) {
		w := newWorld(t)
		w.server.Receive(w.now, inward, mad.Encode(1, request(1)))
		w.listener.Next().Close(w.now)
		w.server.Receive(w.now, inward, mad.Encode(2, request(1)))
		assert.Equal(t, 1, w.listener.Len())
	})
}

func TestBadRequestsAreRejectedAndLeaveNothing(t *testing.T) {
	other := netip.MustParseAddr("192.0.2.9")
	for name, c := range map[string]struct {
		edit   func(*mad.REQ)
		reason uint16
	}{
		"port":         {func(r *mad.REQ) { r.Service++ }, mad.RejectNoListener},
		"port space":   {func(r *mad.REQ) { r.Service = mad.SpaceUDP.Service(serverAddr.Port()) }, mad.RejectNoListener},
		"transport":    {func(r *mad.REQ) { r.Transport = 1 }, mad.RejectTransport},
		"sender's GID": {func(r *mad.REQ) { r.Primary.LocalGID = other }, mad.RejectGID},
		"our GID":      {func(r *mad.REQ) { r.Primary.RemoteGID = other }, mad.RejectGID},
		"no MTU":       {func(r *mad.REQ) { r.MTU = 0 }, mad.RejectMTU},
		"unknown MTU":  {func(r *mad.REQ) { r.MTU = 9 }, mad.RejectMTU},
		"IP version":   {func(r *mad.REQ) { r.Data[1] = 0 }, mad.RejectApplication},
		"source":       {func(r *mad.REQ) { r.Data[19]++ }, mad.RejectApplication},
		"destination":  {func(r *mad.REQ) { r.Data[35]++ }, mad.RejectApplication},
	} {
		w, req := newWorld(t), request(1)
		c.edit(req)
		w.server.Receive(w.now, inward, mad.Encode(1, req))
		assert.Equal(t, c.reason, w.last().(*mad.REJ).Reason, name)
		assert.Empty(t, w.server.conns, name)
	}
}

func TestMTUTooLarge(t *testing.T) {
	w := newWorld(t, func(c *Config) { c.MTU = func(Route) int { return 1404 } })
	client := w.dial()
	w.run(2 * latency)
	assert.Equal(t, []error{&MTUError{Asked: 4096, Supported: 1024}}, client.heard)
	require.ErrorIs(t, client.Err(), syscall.ECONNREFUSED)
	require.ErrorContains(t, client.Err(), "MTU of 4096 bytes, only 1024")

	client = w.dial(func(d *Dial) { d.MTU = 1024 })
	w.run(latency)
	w.listener.Next().RejectMTU(w.now, 600)
	w.run(latency)
	assert.Equal(t, []error{&MTUError{Asked: 1024, Supported: 512}}, client.heard)

	// A figure that is no smaller would have the dialer try for ever.
	assert.Equal(t, &MTUError{Asked: 1024}, rejection(&mad.REJ{Reason: mad.RejectMTU, InfoLen: 1, Info: [72]byte{0x30}}, 1024))
}

func TestStrangersAreCountedAndIgnored(t *testing.T) {
	w := newWorld(t)
	client, server := w.connect()
	ids, wrong := client.ids, mad.IDs{LocalID: client.ids.LocalID + 1, RemoteID: client.ids.RemoteID}
	stranger := Route{Local: serverAddr.Addr(), Remote: netip.MustParseAddr("192.0.2.9")}
	for _, m := range []mad.Message{w.sent[0], &mad.DREQ{IDs: ids, RemoteQPN: server.qpn}, &mad.REJ{IDs: ids}} {
		w.server.Receive(w.now, stranger, mad.Encode(0, m))
	}
	for _, m := range []mad.Message{
		&mad.DREQ{IDs: ids, RemoteQPN: server.qpn + 1}, &mad.DREQ{IDs: wrong, RemoteQPN: server.qpn}, &mad.REJ{IDs: wrong},
		&mad.MRA{}, &mad.REP{}, &mad.RTU{}, &mad.DREP{}, &mad.SIDRRep{},
	} {
		w.server.Receive(w.now, inward, mad.Encode(0, m))
	}
	good := mad.Encode(0, &mad.DREQ{IDs: ids, RemoteQPN: server.qpn})
	for n := range good {
		w.server.Receive(w.now, inward, good[:n])
	}
	w.server.Receive(w.now, inward, mad.Encode(0, request(0)))
	stats := w.server.Stats()
	assert.Equal(t, []int64{11, mad.Size + 1}, []int64{stats.Unsolicited, stats.Malformed})
	server.expect(t, nil)
}

func TestUndeliverable(t *testing.T) {
	w := newWorld(t)
	client, lookup := w.dial(), w.resolve(nil)
	req := client.out.message
	w.client.Undeliverable(w.now, outward, req[:mad.HeaderSize+3], verbs.ErrNoListener)
	w.client.Undeliverable(w.now, outward, mad.Encode(client.tid+1, w.sent[0]), verbs.ErrNoListener)
	client.expect(t)
	w.client.Undeliverable(w.now, outward, req[:mad.HeaderSize+4], verbs.ErrNoListener)
	client.expect(t, verbs.ErrNoListener)
	w.client.Undeliverable(w.now, outward, lookup.out.message, verbs.ErrNoListener)
	lookup.expect(t, verbs.ErrNoListener)
	assert.Zero(t, w.client.Deadline())
}

func TestAFullBacklogOnlyDelays(t *testing.T) {
	w := newWorld(t)
	w.listener.limit = 1
	w.dial()
	second := w.dial()
	w.run(latency)
	assert.EqualValues(t, 1, w.server.Stats().Overflowed)
	w.accept(w.listener.Next())
	w.run(timers.ResponseTimeout)
	w.accept(w.listener.Next())
	w.run(latency)
	second.expect(t, nil)
}

func heapSize() int64 {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestAFloodHoldsBoundedMemory(t *testing.T) {
	for name, c := range map[string]struct {
		serve func(*Listener, time.Time)
		most  int
	}{
		"ignored":  {func(*Listener, time.Time) {}, verbs.DefaultBacklog},
		"rejected": {func(l *Listener, now time.Time) { l.Next().Close(now) }, maxEnded},
		"closed, with no DREP": {func(l *Listener, now time.Time) {
			c := l.Next()
			require.NoError(t, c.Accept(now, Params{}, timers, func(error) {}))
			c.Establish()
			c.Close(now)
		}, 2 * maxEnded},
	} {
		m, now, before := New(Config{Send: func(Route, []byte) {}}), time.Unix(1, 0), heapSize()
		l, err := m.Listen(serverAddr, 0, func() {})
		require.NoError(t, err)
		for id := range uint32(30_000) {
			m.Receive(now, inward, mad.Encode(1, request(id+1)))
			c.serve(l, now)
		}
		assert.Less(t, heapSize()-before, int64(c.most)*2048, name)
		assert.Len(t, m.conns, c.most, name)
	}
}

func TestPortsAndLimits(t *testing.T) {
	w := newWorld(t)
	_, err := w.server.Listen(serverAddr, 0, nil)
	require.ErrorIs(t, err, syscall.EADDRINUSE)
	anyPort := netip.AddrPortFrom(serverAddr.Addr(), 0)
	for range freePorts {
		if _, err := w.server.Listen(anyPort, 0, nil); err != nil {
			t.Fatal(err)
		}
	}
	_, err = w.server.Listen(anyPort, 0, nil)
	require.ErrorIs(t, err, syscall.EADDRNOTAVAIL)

	client := w.dial()
	d := Dial{Local: client.Local, Remote: serverAddr, MTU: 256}
	_, err = w.client.Connect(w.now, d, nil)
	require.ErrorIs(t, err, syscall.EADDRINUSE)
	d.MTU = 255
	_, err = w.client.Connect(w.now, d, nil)
	require.ErrorContains(t, err, "MTU of 255")
	d.Params.Data = make([]byte, 57)
	_, err = w.client.Connect(w.now, d, nil)
	require.ErrorContains(t, err, "limit of 56")
	d.Remote = netip.MustParseAddrPort("[::1]:1")
	_, err = w.client.Connect(w.now, d, nil)
	require.ErrorContains(t, err, "one family")

	w.run(latency)
	c := w.listener.Next()
	require.ErrorContains(t, c.Accept(w.now, Params{Data: make([]byte, 197)}, timers, nil), "limit of 196")
	require.ErrorContains(t, c.Reject(w.now, make([]byte, 149)), "limit of 148")
	w.accept(c)
}

func TestIdentifiersAreUnpredictable(t *testing.T) {
	seen := map[uint64]bool{}
	for range 4 {
		w := newWorld(t, func(c *Config) { c.Rand = nil })
		a, b := w.dial(), w.dial()
		for _, v := range []uint64{w.client.cfg.GUID, a.tid, uint64(a.ids.LocalID), uint64(b.ids.LocalID - a.ids.LocalID)} {
			seen[v] = true
		}
	}
	assert.Len(t, seen, 16)
}

type resolution struct {
	*Lookup
	Answer
	side
}

func (w *world) resolve(data []byte) *resolution {
	r := new(resolution)
	var err error
	q := Query{Local: netip.AddrPortFrom(clientAddr, 9), Remote: serverAddr, Route: outward, Data: data}
	r.Lookup, err = w.client.Resolve(w.now, q, timers, func(a Answer, err error) { r.Answer = a; r.handle(err) })
	require.NoError(w.t, err)
	return r
}

func TestResolve(t *testing.T) {
	w := newWorld(t)
	var asked Query
	s, err := w.server.Serve(serverAddr, func(q Query) (Answer, bool) {
		asked = q
		return Answer{QPN: 5, QKey: DatagramQKey, Data: []byte("why")}, q.Data[0] == 'y'
	})
	require.NoError(t, err)
	_, err = w.server.Serve(serverAddr, nil)
	require.ErrorIs(t, err, syscall.EADDRINUSE)

	no, cancelled, yes := w.resolve([]byte("n")), w.resolve(nil), w.resolve([]byte("y"))
	cancelled.Cancel()
	w.settle()
	assert.Equal(t, Query{Local: serverAddr, Remote: netip.AddrPortFrom(clientAddr, 9), Route: inward, Data: padded("y", MaxResolveData)}, asked)
	assert.Equal(t, Answer{QPN: 5, QKey: DatagramQKey, Data: padded("why", MaxAnswerData)}, yes.Answer)
	assert.Equal(t, []error{&verbs.RejectError{Reason: 28, Data: padded("why", MaxAnswerData)}}, no.heard)
	cancelled.expect(t)

	s.Close()
	gone := w.resolve(nil)
	w.settle()
	gone.expect(t, verbs.ErrNoListener)

	w.fault = loseAll
	silent := w.resolve(nil)
	w.run(timers.GiveUp())
	silent.expect(t, verbs.ErrUnreachable)
	_, err = w.client.Resolve(w.now, Query{Local: serverAddr, Remote: serverAddr, Data: make([]byte, 181)}, timers, nil)
	require.ErrorIs(t, err, syscall.EMSGSIZE)
}

// BenchmarkConnection opens and closes a connection, at both ends, beside others.
func BenchmarkConnection(b *testing.B) {
	for _, others := range []int{10, 1000, 10_000} {
		b.Run(fmt.Sprint(others), func(b *testing.B) {
			w := newWorld(b)
			for range others {
				w.connect()
			}
			b.ReportAllocs()
			for b.Loop() {
				client, _ := w.connect()
				client.Close(w.now)
				w.run(2 * latency)
				w.sent = w.sent[:0]
			}
		})
	}
}
