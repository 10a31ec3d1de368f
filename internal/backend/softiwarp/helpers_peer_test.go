package softiwarp

import (
	"encoding/binary"
	"hash/crc32"
	"io"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

const crcAndEnhanced = withCRC | enhanced

func enhancedWith(kind string, ird, ord int) []byte {
	return handshake(kind, crcAndEnhanced, 2, be16(ird), be16(ord))
}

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

// frameLen returns the size of the FPDU with which b begins.
func frameLen(b []byte) int { return (2+int(binary.BigEndian.Uint16(b))+3)&^3 + 4 }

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

// A rawPeer is the far end of a TCP connection. It and the encoders in this file are
// written from the RFCs, without the codecs under test.
type rawPeer struct {
	*net.TCPConn
	t     testing.TB
	noCRC bool
}

func newRawPeer(t testing.TB, c net.Conn, err error) *rawPeer {
	t.Helper()
	require.NoError(t, err)
	t.Cleanup(func() { c.Close() })
	require.NoError(t, c.SetDeadline(time.Now().Add(testTimeout)))
	return &rawPeer{TCPConn: c.(*net.TCPConn), t: t}
}

func dialRaw(t testing.TB, l verbs.Listener) *rawPeer {
	t.Helper()
	c, err := net.Dial("tcp", l.Addr().String())
	return newRawPeer(t, c, err)
}

func (p *rawPeer) transmit(b ...[]byte) {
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

// message returns the payload of the next tagged message, checking that nothing
// comes between its segments.
func (p *rawPeer) message() (op byte, payload []byte) {
	p.t.Helper()
	for {
		s := p.segment()
		require.LessOrEqual(p.t, len(s), 64768)
		require.True(p.t, payload == nil || s[1] == op, "messages interleave")
		require.EqualValues(p.t, len(payload), binary.BigEndian.Uint64(s[6:]))
		op = s[1]
		payload = append(payload, s[14:]...)
		if s[0] == taggedLast {
			return op, payload
		}
	}
}
