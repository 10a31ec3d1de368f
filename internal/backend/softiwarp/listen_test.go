package softiwarp

import (
	"net"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestBadRequestsLeaveTheListenerServing(t *testing.T) {
	l := listen(t, Config{}, verbs.ListenConfig{})
	for name, c := range map[string]struct{ request, reply []byte }{
		"Markers":   {handshake("Req", markers|enhanced, 2, be16(1), be16(1)), handshake("Rep", crcAndEnhanced|rejected, 2, be16(0), be16(0))},
		"Revision0": {handshake("Req", 0, 0), handshake("Rep", withCRC|rejected, 1)},
		"Revision3": {slices.Concat(handshake("Req", 0, 3), large), handshake("Rep", withCRC|rejected, 2)},
		// RFC 5044 has no answer to these but to close.
		"Key":      {request: []byte("GET /\r\n")},
		"NoDepths": {request: handshake("Req", enhanced, 2, be16(1))},
		"LongData": {request: handshake("Req", 0, 1, make([]byte, 513))[:20]},
	} {
		t.Run(name, func(t *testing.T) {
			p := dialRaw(t, l)
			p.transmit(c.request)
			p.expect(append([]byte{}, c.reply...))
			p.expectEnd()
		})
	}
	p, q := openRaw(t, l, true)
	exchange(t, p, conformance.Drive(t, q), 1, 1)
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
