package cm

import (
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mad"
)

func TestHandshakeCarriesParameters(t *testing.T) {
	w := newTestNet(t)
	asked := Params{QPN: 10, PSN: 11, InitiatorDepth: 1, ResponderDepth: 2, RNRRetries: 3, Retries: 4, AckTimeout: 5, Data: padded("hello", MaxConnectData)}
	given := Params{QPN: 20, PSN: 21, InitiatorDepth: 2, ResponderDepth: 1, RNRRetries: 6, Data: padded("welcome", MaxAcceptData)}
	client := w.dial(func(d *Dial) { d.Params, d.MTU, d.Route.TrafficClass, d.Route.FlowLabel = asked, 1404, 72, 0xabcde })
	client.onEstablished = func() { assert.IsType(t, &mad.REP{}, w.last(), "the RTU must wait for the handler") }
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

	client.DisconnectData = []byte("bye")
	client.Close(w.now)
	w.run(latency)
	assert.Equal(t, padded("bye", 220), server.PeerDisconnectData)
}

func TestMTUTooLarge(t *testing.T) {
	w := newTestNet(t, func(c *Config) { c.MTU = func(Route) int { return 1404 } })
	client := w.dial()
	w.run(2 * latency)
	assert.Equal(t, []error{&MTUError{Asked: 4096, Supported: 1024}}, client.events)
	require.ErrorIs(t, client.Err(), syscall.ECONNREFUSED)
	require.ErrorContains(t, client.Err(), "MTU of 4096 bytes, only 1024")

	client = w.dial(func(d *Dial) { d.MTU = 1024 })
	w.run(latency)
	w.listener.Next().RejectMTU(w.now, 600)
	w.run(latency)
	assert.Equal(t, []error{&MTUError{Asked: 1024, Supported: 512}}, client.events)

	// A figure that is no smaller would have the dialer try for ever.
	assert.Equal(t, &MTUError{Asked: 1024}, rejectError(&mad.REJ{Reason: mad.RejectMTU, InfoLen: 1, Info: [72]byte{0x30}}, 1024))
}

// A listener on a device has only the private data of its rejection to name its MTU with.
func TestMTUInPrivateData(t *testing.T) {
	rej := &mad.REJ{Reason: mad.RejectApplication}
	copy(rej.Data[:], verbs.MTUData(1024))
	assert.Equal(t, &MTUError{Asked: 4096, Supported: 1024}, rejectError(rej, 4096))
	assert.ErrorIs(t, rejectError(rej, 1024), verbs.ErrRejected, "asking again would not help")

	own := new(mad.REJ)
	setMTUReason(own, mad.MTU1024)
	assert.Equal(t, rej.Data, own.Data)
}
