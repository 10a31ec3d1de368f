package softiwarp

import (
	"encoding/binary"
	"hash/crc32"
	"io"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// This file is a peer written from the RFCs, without the codecs under test.

const patience = 60 * time.Second

// The flags of a handshake, and of its enhanced words.
const (
	markers, withCRC, rejected, enhanced = 0x80, 0x40, 0x20, 0x10

	peerToPeer, sendRTR = 0x8000, 0x4000 // beside the IRD
	writeRTR, readRTR   = 0x8000, 0x4000 // beside the ORD
)

// The first byte of a segment, and the second.
const (
	taggedLast, taggedMore, untaggedLast, untaggedMore = 0xc1, 0x81, 0x41, 0x01

	opWrite, opRead, opResponse, opSend, opSendInvalidate = 0x40, 0x41, 0x42, 0x43, 0x44
	opSendSolicited, opSendBoth, opTerminate              = 0x45, 0x46, 0x47
)

func be16(v int) []byte    { return binary.BigEndian.AppendUint16(nil, uint16(v)) }
func be32(v uint32) []byte { return binary.BigEndian.AppendUint32(nil, v) }
func be64(v uint64) []byte { return binary.BigEndian.AppendUint64(nil, v) }

func handshake(kind string, flags, revision byte, data ...[]byte) []byte {
	body := slices.Concat(data...)
	return slices.Concat([]byte("MPA ID "+kind+" Frame"), []byte{flags, revision}, be16(len(body)), body)
}

func fpdu(segment ...[]byte) []byte {
	body := slices.Concat(segment...)
	b := slices.Concat(be16(len(body)), body, make([]byte, (4-(2+len(body))%4)%4))
	return binary.LittleEndian.AppendUint32(b, crc32.Checksum(b, crc32.MakeTable(crc32.Castagnoli)))
}

func tagged(first, op byte, key uint32, addr uint64, payload []byte) []byte {
	return fpdu([]byte{first, op}, be32(key), be64(addr), payload)
}

func untagged(first, op byte, key, queue, msn, offset uint32, payload []byte) []byte {
	return fpdu([]byte{first, op}, be32(key), be32(queue), be32(msn), be32(offset), payload)
}

func write(key uint32, addr uint64, p []byte) []byte {
	return tagged(taggedLast, opWrite, key, addr, p)
}
func send(msn uint32, p []byte) []byte { return untagged(untaggedLast, opSend, 0, 0, msn, 0, p) }

const peerSink = 0x5151

func read(msn, key uint32, addr uint64, n uint32) []byte {
	return untagged(untaggedLast, opRead, 0, 1, msn, 0, slices.Concat(be32(peerSink), be64(0), be32(n), be32(key), be64(addr)))
}

func terminate(cause int) []byte {
	return untagged(untaggedLast, opTerminate, 0, 2, 1, 0, slices.Concat(be16(cause), be16(0)))
}

// A rawPeer is the far end of a TCP connection.
type rawPeer struct {
	*net.TCPConn
	t     *testing.T
	noCRC bool
}

func newRawPeer(t *testing.T, c net.Conn, err error) *rawPeer {
	t.Helper()
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	require.NoError(t, c.SetDeadline(time.Now().Add(patience)))
	return &rawPeer{TCPConn: c.(*net.TCPConn), t: t}
}

func dialRaw(t *testing.T, l verbs.Listener) *rawPeer {
	t.Helper()
	c, err := net.Dial("tcp", l.Addr().String())
	return newRawPeer(t, c, err)
}

func (p *rawPeer) say(b ...[]byte) {
	p.t.Helper()
	_, err := p.Write(slices.Concat(b...))
	require.NoError(p.t, err)
}

func (p *rawPeer) take(n int) []byte {
	p.t.Helper()
	b := make([]byte, n)
	_, err := io.ReadFull(p, b)
	require.NoError(p.t, err)
	return b
}

func (p *rawPeer) expect(want []byte) {
	p.t.Helper()
	require.Equal(p.t, want, p.take(len(want)))
}

func (p *rawPeer) expectEnd() {
	p.t.Helper()
	rest, err := io.ReadAll(p)
	require.NoError(p.t, err)
	require.Empty(p.t, rest)
}

// segment returns the next segment that is not an empty Write.
func (p *rawPeer) segment() []byte {
	p.t.Helper()
	for {
		length := p.take(2)
		n := int(binary.BigEndian.Uint16(length))
		rest := p.take((2+n+3)&^3 + 4 - 2)
		want := fpdu(rest[:n])
		if p.noCRC {
			clear(want[len(want)-4:])
		}
		require.Equal(p.t, want[2+n:], rest[n:], "padding and CRC")
		if n != 14 || rest[1] != opWrite {
			return rest[:n]
		}
	}
}

// expectTerminate skips to a Terminate, and returns what follows its cause.
func (p *rawPeer) expectTerminate(cause int) []byte {
	p.t.Helper()
	s := p.segment()
	for s[1] != opTerminate {
		s = p.segment()
	}
	require.Equal(p.t, terminate(cause)[2:22], s[:20], "the Terminate")
	p.expectEnd()
	return s[20:]
}

func listen(t *testing.T, c Config, cfg verbs.ListenConfig) verbs.Listener {
	t.Helper()
	l, err := New(c).Listen(netip.AddrPortFrom(loopback, 0), cfg)
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

var depths = verbs.Params{InitiatorDepth: 2, ResponderDepth: 2}

// acceptOne accepts l's next request, and returns the queue pair undriven.
func acceptOne(t *testing.T, l verbs.Listener, cfg verbs.QPConfig) (verbs.QP, error) {
	t.Helper()
	r, err := l.Next(t.Context())
	require.NoError(t, err)
	q, err := r.NewQP(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { q.Close() })
	return q, r.Accept(t.Context(), depths)
}

// openRaw connects a raw initiator to l.
func openRaw(t *testing.T, l verbs.Listener, crc bool) (*rawPeer, verbs.QP) {
	t.Helper()
	flags := byte(enhanced)
	if crc {
		flags |= withCRC
	}
	p := dialRaw(t, l)
	p.noCRC = !crc
	p.say(handshake("Req", flags, 2, be16(peerToPeer|2), be16(writeRTR|2)), write(1, 0, nil))
	cfg := conformance.Config()
	cfg.FailureTimeout = 3 * patience // a raw peer leaves its socket full for as long as it likes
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
