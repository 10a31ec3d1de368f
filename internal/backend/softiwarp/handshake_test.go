package softiwarp

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

const both = withCRC | enhanced

func enhancedWith(kind string, ird, ord int) []byte {
	return handshake(kind, both, 2, be16(ird), be16(ord))
}

var ourRequest = enhancedWith("Req", peerToPeer|sendRTR|2, writeRTR|readRTR|2)

// exchange checks that Sends pass both ways, the peer's with the given number.
func exchange(t *testing.T, p *rawPeer, e *conformance.End, theirs, ours uint32) {
	t.Helper()
	buf := make([]byte, 8)
	e.PostRecv(1, segs(buf)...)
	p.say(send(theirs, small))
	require.Equal(t, verbs.Completion{ID: 1, Op: verbs.OpRecv, Len: 8}, e.Received())
	require.Equal(t, small, buf)
	e.Do(verbs.SendWR{Op: verbs.OpSend, Segments: segs(small)})
	require.Equal(t, send(ours, small), fpdu(p.segment()))
}

func TestResponder(t *testing.T) {
	l := listen(t, Config{}, verbs.ListenConfig{})
	emptyResponse := tagged(taggedLast, opResponse, peerSink, 0, nil)
	for name, c := range map[string]struct {
		request, reply, rtr, answer []byte
		ord, ird                    int
		sends                       uint32
	}{
		"Revision1":      {request: handshake("Req", 0, 1), reply: handshake("Rep", withCRC, 1), ord: 2, ird: 2},
		"PlainRevision2": {request: handshake("Req", 0, 2), reply: handshake("Rep", withCRC, 2), ord: 2, ird: 2},
		"LikeSIW":        {request: handshake("Req", enhanced, 2, be16(0), be16(1)), reply: enhancedWith("Rep", 1, 0), ird: 1},
		"Unnegotiated":   {request: enhancedWith("Req", 0x3fff, 0x3fff), reply: enhancedWith("Rep", 0x3fff, 0x3fff), ord: 2, ird: 2},
		"WriteRTR": {
			request: enhancedWith("Req", peerToPeer|9, writeRTR|readRTR|9), reply: enhancedWith("Rep", peerToPeer|2, writeRTR|2),
			rtr: write(1, 0, nil), ord: 2, ird: 2,
		},
		"ReadRTR": {
			request: enhancedWith("Req", peerToPeer, readRTR), reply: enhancedWith("Rep", peerToPeer|1, readRTR),
			rtr: read(1, 1, 0, 0), answer: emptyResponse, ird: 1,
		},
		"SendRTR": {
			request: enhancedWith("Req", peerToPeer|sendRTR, 0), reply: enhancedWith("Rep", peerToPeer|sendRTR, 0),
			rtr: send(1, nil), sends: 1,
		},
	} {
		t.Run(name, func(t *testing.T) {
			p := dialRaw(t, l)
			for _, b := range slices.Concat(c.request, c.rtr) {
				p.say([]byte{b})
			}
			q, err := acceptOne(t, l, conformance.Config())
			require.NoError(t, err)
			p.expect(slices.Concat(c.reply, c.answer))
			require.Equal(t, [2]int{c.ord, c.ird}, [2]int{q.Info().InitiatorDepth, q.Info().ResponderDepth})
			exchange(t, p, conformance.Drive(t, q), c.sends+1, 1)
		})
	}
}

func TestInitiator(t *testing.T) {
	emptyRead := untagged(untaggedLast, opRead, 0, 1, 1, 0, slices.Concat(be32(1), be64(0), be32(0), be32(1), be64(0)))
	for name, c := range map[string]struct {
		config             Config
		request            []byte
		reply, rtr, answer []byte
		ord, ird           int
		sends              uint32
	}{
		"WriteRTR": {reply: enhancedWith("Rep", peerToPeer|1, writeRTR|3), rtr: write(1, 0, nil), ord: 1, ird: 3},
		"SendRTR":  {reply: enhancedWith("Rep", peerToPeer|sendRTR|9, 0), rtr: send(1, nil), sends: 1, ord: 2},
		"ReadRTR": {
			reply: enhancedWith("Rep", peerToPeer|1, readRTR), rtr: emptyRead,
			answer: tagged(taggedLast, opResponse, 1, 0, nil), ord: 1,
		},
		"NotPeerToPeer":     {reply: enhancedWith("Rep", 2, 2), rtr: write(1, 0, nil), ord: 2, ird: 2},
		"Unnegotiated":      {reply: enhancedWith("Rep", 0x3fff, 0x3fff), rtr: write(1, 0, nil), ord: 2, ird: 2},
		"AnsweredRevision1": {reply: handshake("Rep", 0, 1), rtr: write(1, 0, nil), ord: 2, ird: 2},
		"Revision1WhosePeerWantsCRC": {
			config: Config{MPARevision: 1, DisableCRC: true}, request: handshake("Req", 0, 1),
			reply: handshake("Rep", withCRC, 1), rtr: write(1, 0, nil), ord: 2, ird: 2,
		},
	} {
		t.Run(name, func(t *testing.T) {
			p, q, done := dialRawResponder(t, c.config)
			if c.request == nil {
				c.request = ourRequest
			}
			p.expect(c.request)
			p.say(c.reply)
			require.NoError(t, (<-done).err)
			p.expect(c.rtr)
			p.say(c.answer)
			require.Equal(t, [2]int{c.ord, c.ird}, [2]int{q.Info().InitiatorDepth, q.Info().ResponderDepth})
			exchange(t, p, conformance.Drive(t, q), 1, c.sends+1)
		})
	}
}

func TestDataRightBehindTheReply(t *testing.T) {
	eachSocket(t, func(t *testing.T, c Config) {
		p, q, done := dialRawResponder(t, c)
		e := conformance.Drive(t, q) // a Wait may come before the socket
		e.PostRecv(1, segs(make([]byte, 8))...)
		p.say(enhancedWith("Rep", peerToPeer, writeRTR), send(1, small))
		require.NoError(t, (<-done).err)
		require.EqualValues(t, 8, e.Received().Len)
	})
}

func TestBadReplies(t *testing.T) {
	for name, c := range map[string]struct {
		reply []byte
		cause int
		want  error
		text  string
	}{
		"Markers":     {handshake("Rep", markers|withCRC, 1), 0x2004, verbs.ErrProtocol, "MPA markers, which are not supported"},
		"Revision":    {handshake("Rep", withCRC, 3), 0x2004, verbs.ErrProtocol, "MPA revision 3"},
		"NoRTR":       {enhancedWith("Rep", peerToPeer, 0), 0x2007, verbs.ErrProtocol, "ready-to-receive"},
		"Depth":       {enhancedWith("Rep", 0, 129), 0x2006, verbs.ErrProtocol, "over the limit of 128"},
		"NoDepths":    {handshake("Rep", both, 2), 0x2004, verbs.ErrProtocol, "without read depths"},
		"LongData":    {handshake("Rep", 0, 1, make([]byte, 513)), 0x2004, verbs.ErrProtocol, "over the limit of 512"},
		"Echo":        {ourRequest, 0x2004, verbs.ErrProtocol, "does not speak iWARP"},
		"OtherServer": {[]byte("SSH-\x1b[2J"), 0x2004, verbs.ErrProtocol, `"SSH-\x1b[2J"`},
		"OldPeer":     {handshake("Rep", rejected, 1), 0, verbs.ErrRejected, "MPARevision"},
		"SIWRefusal":  {handshake("Rep", rejected|enhanced, 2), 0, verbs.ErrRejected, "reason 28"},
		"HangUp":      {ourRequest[:4], 0, verbs.ErrDisconnected, "without an MPA Reply"},
	} {
		t.Run(name, func(t *testing.T) {
			p, _, done := dialRawResponder(t, Config{})
			p.expect(ourRequest)
			p.say(c.reply)
			require.NoError(t, p.CloseWrite())
			err := (<-done).err
			require.ErrorIs(t, err, c.want)
			require.ErrorContains(t, err, c.text)
			require.NotErrorIs(t, err, io.EOF)
			if c.cause != 0 {
				p.expectTerminate(c.cause)
			}
		})
	}
}

func TestBadRequestsLeaveTheListenerServing(t *testing.T) {
	l := listen(t, Config{}, verbs.ListenConfig{})
	for name, c := range map[string]struct{ request, reply []byte }{
		"Markers":   {handshake("Req", markers|enhanced, 2, be16(1), be16(1)), handshake("Rep", both|rejected, 2, be16(0), be16(0))},
		"Revision0": {handshake("Req", 0, 0), handshake("Rep", withCRC|rejected, 1)},
		"Revision3": {slices.Concat(handshake("Req", 0, 3), large), handshake("Rep", withCRC|rejected, 2)},
		// RFC 5044 has no answer to these but to close.
		"Key":      {request: []byte("GET /\r\n")},
		"NoDepths": {request: handshake("Req", enhanced, 2, be16(1))},
		"LongData": {request: handshake("Req", 0, 1, make([]byte, 513))[:20]},
	} {
		t.Run(name, func(t *testing.T) {
			p := dialRaw(t, l)
			p.say(c.request)
			p.expect(append([]byte{}, c.reply...))
			p.expectEnd()
		})
	}
	p, q := openRaw(t, l, true)
	exchange(t, p, conformance.Drive(t, q), 1, 1)
}

func TestAcceptWaitsForTheFirstFrame(t *testing.T) {
	l := listen(t, Config{}, verbs.ListenConfig{})
	for name, c := range map[string]struct {
		first  []byte
		hangUp bool
		want   error
	}{
		"Silence":   {want: verbs.ErrUnreachable},
		"HangUp":    {first: small, hangUp: true, want: verbs.ErrDisconnected},
		"Terminate": {first: terminate(0x2007), want: verbs.ErrProtocol},
		"BadCRC":    {first: damage(write(1, 0, nil), -1), want: verbs.ErrProtocol},
	} {
		t.Run(name, func(t *testing.T) {
			p := dialRaw(t, l)
			p.say(ourRequest, c.first)
			if c.hangUp {
				require.NoError(t, p.CloseWrite())
			}
			cfg := conformance.Config()
			if name == "Silence" {
				cfg.FailureTimeout = 50 * time.Millisecond
			}
			_, err := acceptOne(t, l, cfg)
			require.ErrorIs(t, err, c.want)
			_, err = io.ReadAll(p)
			require.NoError(t, err)
		})
	}
}

func TestSilentConnectionsAreBounded(t *testing.T) {
	t.Run("InTime", func(t *testing.T) {
		p := dialRaw(t, listen(t, Config{}, verbs.ListenConfig{Options: verbs.Options{FailureTimeout: 50 * time.Millisecond}}))
		p.expectEnd()
	})
	t.Run("InNumber", func(t *testing.T) {
		const limit = 4
		l, err := New(Config{}).listen(netip.AddrPortFrom(loopback, 0), verbs.ListenConfig{Options: verbs.Options{FailureTimeout: time.Hour}}, limit)
		require.NoError(t, err)
		defer l.Close()
		var silent []*rawPeer
		for range limit + 2 {
			silent = append(silent, dialRaw(t, l))
		}
		p, q := openRaw(t, l, true)
		exchange(t, p, conformance.Drive(t, q), 1, 1)
		for _, p := range silent[:3] {
			p.expectEnd()
		}
		require.NoError(t, l.Close())
		for _, p := range silent[3:] {
			p.expectEnd()
		}
	})
}

func TestPortTaken(t *testing.T) {
	tcp, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer tcp.Close()
	_, err = New(Config{}).Listen(addrOf(tcp.Addr()), verbs.ListenConfig{})
	require.ErrorIs(t, err, syscall.EADDRINUSE)
	require.ErrorContains(t, err, "iWARP needs TCP port")
}

func TestBadConfig(t *testing.T) {
	for setting, c := range map[string]Config{
		"MPARevision": {MPARevision: 3}, "MaxFPDU": {MaxFPDU: 127}, "CongestionControl": {CongestionControl: "no such"},
	} {
		p := New(c)
		_, err := p.Listen(netip.AddrPortFrom(loopback, 0), verbs.ListenConfig{})
		require.ErrorContains(t, err, setting)

		path, err := p.Route(t.Context(), verbs.Query{Remote: listen(t, Config{}, verbs.ListenConfig{}).Addr()})
		require.NoError(t, err)
		q, err := p.NewQP(t.Context(), path, conformance.Config())
		if err == nil {
			_, err = q.Connect(t.Context(), depths)
			require.NoError(t, q.Close())
		}
		require.ErrorContains(t, err, setting)
	}
}

func TestCloseEndsConnect(t *testing.T) {
	p, q, done := dialRawResponder(t, Config{})
	p.expect(ourRequest)
	require.NoError(t, q.Close())
	require.ErrorIs(t, (<-done).err, net.ErrClosed)
	p.expectEnd()
	_, err := q.(verbs.ActiveQP).Connect(context.Background(), depths)
	require.ErrorIs(t, err, net.ErrClosed)
}

func TestInfoReportsWhatTCPLacks(t *testing.T) {
	cfg := conformance.Config()
	cfg.Timers = qos.Timers{CM: qos.CMTimers{Retries: 3}, QP: qos.QPTimers{AckTimeout: time.Second}, Keepalive: -1}
	l := listen(t, Config{}, verbs.ListenConfig{})
	path, err := New(Config{}).Route(t.Context(), verbs.Query{Remote: l.Addr()})
	require.NoError(t, err)
	path.FlowLabel = 5
	q, err := New(Config{}).NewQP(t.Context(), path, cfg)
	require.NoError(t, err)
	defer q.Close()
	done := startConnect(t, q)
	server, err := acceptOne(t, l, conformance.Config())
	require.NoError(t, errors.Join(err, (<-done).err))

	info := q.Info()
	require.Len(t, info.Unapplied, 3)
	for i, name := range []string{"Timers.CM.Retries ", "Timers.QP.AckTimeout ", "Path.FlowLabel "} {
		require.Contains(t, info.Unapplied[i], name)
	}
	require.Equal(t, qos.Timers{Keepalive: -1}, info.Timers)
	require.Zero(t, info.DetectionTime)
	require.Empty(t, server.Info().Unapplied)
	require.Equal(t, qos.DefaultFailureTimeout, server.Info().DetectionTime)
}
