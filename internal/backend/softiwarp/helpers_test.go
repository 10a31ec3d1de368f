package softiwarp

import (
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var loopback = netip.MustParseAddr("127.0.0.1")

func setup(client, server Config) conformance.Setup {
	return conformance.Setup{Client: New(client), Server: New(server), ListenAddr: loopback}
}

var defaultRequest = enhancedWith("Req", peerToPeer|sendRTR|2, writeRTR|readRTR|2)

// exchange checks that a Send passes in each direction, with the given sequence numbers.
func exchange(t *testing.T, p *rawPeer, e *conformance.End, peerMSN, localMSN uint32) {
	t.Helper()
	buf := make([]byte, 8)
	e.PostRecv(1, segs(buf)...)
	p.transmit(send(peerMSN, small))
	require.Equal(t, verbs.Completion{ID: 1, Op: verbs.OpRecv, Len: 8}, e.Received())
	require.Equal(t, small, buf)
	e.Do(verbs.SendWR{Op: verbs.OpSend, Segments: segs(small)})
	require.Equal(t, send(localMSN, small), fpdu(p.segment()))
}

const testTimeout = 60 * time.Second

func listen(t testing.TB, c Config, cfg verbs.ListenConfig) verbs.Listener {
	t.Helper()
	l, err := New(c).Listen(netip.AddrPortFrom(loopback, 0), cfg)
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

var depths = verbs.Params{InitiatorDepth: 2, ResponderDepth: 2}

// acceptOne accepts l's next request. Nothing polls the queue pair that it returns.
func acceptOne(t testing.TB, l verbs.Listener, cfg verbs.QPConfig) (verbs.QP, error) {
	t.Helper()
	r, err := l.Next(t.Context())
	require.NoError(t, err)
	q, err := r.NewQP(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { q.Close() })
	return q, r.Accept(t.Context(), depths)
}

// openRaw connects a raw initiator to l.
func openRaw(t testing.TB, l verbs.Listener, crc bool) (*rawPeer, verbs.QP) {
	t.Helper()
	flags := byte(enhanced)
	if crc {
		flags |= withCRC
	}
	p := dialRaw(t, l)
	p.noCRC = !crc
	p.transmit(handshake("Req", flags, 2, be16(peerToPeer|2), be16(writeRTR|2)), write(1, 0, nil))
	cfg := conformance.Config()
	cfg.FailureTimeout = 3 * testTimeout // a raw peer leaves its socket full for as long as it likes
	q, err := acceptOne(t, l, cfg)
	require.NoError(t, err)
	p.expect(handshake("Rep", flags, 2, be16(peerToPeer|2), be16(writeRTR|2)))
	return p, q
}

// dialed is the outcome of a Connect.
type dialed struct {
	answer verbs.Params
	err    error
}

func newActive(t *testing.T, c Config, addr netip.AddrPort, cfg verbs.QPConfig) verbs.ActiveQP {
	t.Helper()
	path, err := New(c).Route(t.Context(), verbs.Query{Remote: addr})
	require.NoError(t, err)
	q, err := New(c).NewQP(t.Context(), path, cfg)
	require.NoError(t, err)
	t.Cleanup(func() { q.Close() })
	return q
}

func startConnect(t *testing.T, q verbs.ActiveQP) <-chan dialed {
	done := make(chan dialed, 1)
	go func() {
		answer, err := q.Connect(t.Context(), depths)
		done <- dialed{answer, err}
	}()
	return done
}

// dialRawResponder starts a Connect to a raw peer.
func dialRawResponder(t *testing.T, c Config) (*rawPeer, verbs.QP, <-chan dialed) {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	q := newActive(t, c, addrOf(l.Addr()), conformance.Config())
	done := startConnect(t, q)
	conn, err := l.Accept()
	return newRawPeer(t, conn, err), q, done
}

// eachSocket runs test on both kinds of socket.
func eachSocket(t *testing.T, test func(*testing.T, Config)) {
	t.Run("Direct", func(t *testing.T) { test(t, Config{}) })
	t.Run("Portable", func(t *testing.T) { test(t, Config{portable: true}) })
}

func segs(b ...[]byte) (s []verbs.Segment) {
	for _, buf := range b {
		s = append(s, verbs.Segment{Buf: buf})
	}
	return s
}

// damage flips a bit in the byte of frame at the given index, which may count from the end.
func damage(frame []byte, at int) []byte {
	frame[(at+len(frame))%len(frame)] ^= 1
	return frame
}

var small, large = conformance.Pattern(1, 8), conformance.Pattern(2, 60_000)

// overSocketBuffers is more than two sockets hold.
const overSocketBuffers = 16 << 20

const ms = time.Millisecond
