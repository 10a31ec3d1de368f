package cm

import (
	"net/netip"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
)

func TestInfiniBandRouteIsReversed(t *testing.T) {
	w := newTestNet(t, func(c *Config) { c.InfiniBand = true })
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

func TestRequestsLeaveTheBacklog(t *testing.T) {
	w := newTestNet(t)
	client := w.dial()
	w.run(latency)
	taken := w.listener.Next()
	client.Close(w.now)
	w.run(latency)
	require.ErrorIs(t, taken.Accept(w.now, Params{}, timers, nil), verbs.ErrDisconnected)

	w.server.Receive(w.now, inward, mad.Encode(1, request(1)))
	w.run(backlogTimeout - 1)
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
		w, req := newTestNet(t), request(1)
		c.edit(req)
		w.server.Receive(w.now, inward, mad.Encode(1, req))
		assert.Equal(t, c.reason, w.last().(*mad.REJ).Reason, name)
		assert.Empty(t, w.server.conns, name)
	}
}

func TestAFullBacklogOnlyDelays(t *testing.T) {
	w := newTestNet(t)
	w.listener.maxBacklog = 1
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
