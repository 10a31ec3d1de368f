package softiwarp

import (
	"context"
	"io"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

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
				c.request = defaultRequest
			}
			p.expect(c.request)
			p.transmit(c.reply)
			require.NoError(t, (<-done).err)
			p.expect(c.rtr)
			p.transmit(c.answer)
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
		p.transmit(enhancedWith("Rep", peerToPeer, writeRTR), send(1, small))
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
		"NoDepths":    {handshake("Rep", crcAndEnhanced, 2), 0x2004, verbs.ErrProtocol, "without read depths"},
		"LongData":    {handshake("Rep", 0, 1, make([]byte, 513)), 0x2004, verbs.ErrProtocol, "over the limit of 512"},
		"Echo":        {defaultRequest, 0x2004, verbs.ErrProtocol, "does not speak iWARP"},
		"OtherServer": {[]byte("SSH-\x1b[2J"), 0x2004, verbs.ErrProtocol, `"SSH-\x1b[2J"`},
		"OldPeer":     {handshake("Rep", rejected, 1), 0, verbs.ErrRejected, "MPARevision"},
		"SIWRefusal":  {handshake("Rep", rejected|enhanced, 2), 0, verbs.ErrRejected, "rejected by the peer's application"},
		"HangUp":      {defaultRequest[:4], 0, verbs.ErrDisconnected, "without an MPA Reply"},
	} {
		t.Run(name, func(t *testing.T) {
			p, _, done := dialRawResponder(t, Config{})
			p.expect(defaultRequest)
			p.transmit(c.reply)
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

func TestALastMessageIsSentThoughTheWaitIsOver(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	c, err := net.Dial("tcp", l.Addr().String())
	p := newRawPeer(t, c, err)
	accepted, err := l.Accept()
	require.NoError(t, err)
	require.NoError(t, sendAndClose(accepted.(*net.TCPConn), small, -time.Second))
	p.expect(small)
	p.expectEnd()
}

func TestCloseEndsConnect(t *testing.T) {
	p, q, done := dialRawResponder(t, Config{})
	p.expect(defaultRequest)
	require.NoError(t, q.Close())
	require.ErrorIs(t, (<-done).err, net.ErrClosed)
	p.expectEnd()
	_, err := q.(verbs.ActiveQP).Connect(context.Background(), depths)
	require.ErrorIs(t, err, net.ErrClosed)
}
