package softiwarp

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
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

// Were each given its time only once it had a place, the last would wait for over half a minute.
func TestSilentConnectionsAgeInTheSystemsBacklog(t *testing.T) {
	t.Parallel()
	const limit, silent = 2, 100
	var evicted atomic.Int64
	cfg := verbs.ListenConfig{Options: verbs.Options{FailureTimeout: time.Hour}}
	cfg.Dropped = func(netip.AddrPort, error) { evicted.Add(1) }
	l, err := New(Config{}).listen(netip.AddrPortFrom(loopback, 0), cfg, limit)
	require.NoError(t, err)
	defer l.Close()
	if !tcpInfoWorks(newTCPConn(dialRaw(t, l).TCPConn).raw()) {
		t.Skip("this system does not show a connection's age")
	}
	for i := 1; i < silent; i++ {
		dialRaw(t, l).transmit(handshake("Req", 0, 1)[:i%20])
	}
	dialRaw(t, l).transmit(handshake("Req", 0, 1))
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	r, err := l.Next(ctx)
	require.NoError(t, err)
	require.NoError(t, r.Reject(nil))
	require.GreaterOrEqual(t, evicted.Load(), int64(silent-limit+1))
}

func TestPortTaken(t *testing.T) {
	tcp, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer tcp.Close()
	_, err = New(Config{}).Listen(addrOf(tcp.Addr()), verbs.ListenConfig{})
	require.ErrorIs(t, err, syscall.EADDRINUSE)
	require.ErrorContains(t, err, "iWARP needs TCP port")
}

// listenForDrops returns a listener, and a channel that gets what it reports as dropped.
func listenForDrops(t *testing.T, cfg verbs.ListenConfig) (verbs.Listener, <-chan error) {
	dropped := make(chan error, 8)
	cfg.Dropped = func(_ netip.AddrPort, err error) { dropped <- err }
	return listen(t, Config{}, cfg), dropped
}

func TestDroppedPeersAreReported(t *testing.T) {
	for sent, want := range map[string]string{
		"GET /index.html HTTP/1.1\r\nAuthorization: secret\r\n\r\n": `sent "GET /index.html HTTP/1.1",`,
		"\x16\x03\x01\x1b[2J":          `sent "\x16\x03\x01\x1b[2J",`,
		strings.Repeat("x", 1000):      `sent "` + strings.Repeat("x", maxQuoted) + `",`,
		string(handshake("Req", 0, 3)): "a revision other than 1 or 2",
	} {
		l, dropped := listenForDrops(t, verbs.ListenConfig{})
		p := dialRaw(t, l)
		p.transmit([]byte(sent))
		_ = p.CloseWrite() // the listener may have reset the connection by now
		err := <-dropped
		require.ErrorIs(t, err, verbs.ErrProtocol)
		require.ErrorContains(t, err, want)
	}

	l, dropped := listenForDrops(t, verbs.ListenConfig{Options: verbs.Options{FailureTimeout: 50 * time.Millisecond}})
	dialRaw(t, l)
	require.ErrorContains(t, <-dropped, "sent no MPA Request")
}

func TestAPortCheckIsNotReported(t *testing.T) {
	l, dropped := listenForDrops(t, verbs.ListenConfig{})
	p := dialRaw(t, l)
	require.NoError(t, p.CloseWrite())
	p.expectEnd()
	require.Empty(t, dropped)
}

func TestAFullBacklogSaysBusy(t *testing.T) {
	l, dropped := listenForDrops(t, verbs.ListenConfig{Backlog: 1})
	first := startConnect(t, newActive(t, Config{}, l.Addr(), conformance.Config()))
	second := startConnect(t, newActive(t, Config{}, l.Addr(), conformance.Config()))
	var refused dialed
	select {
	case refused = <-first:
	case refused = <-second:
	}
	require.ErrorIs(t, verbs.ExplainBusy(refused.err), verbs.ErrBusy)
	require.ErrorIs(t, <-dropped, verbs.ErrBusy)
}
