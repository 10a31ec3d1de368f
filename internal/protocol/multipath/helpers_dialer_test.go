package multipath_test

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/protocol/stream"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A manualDialer speaks the protocol as docs/multipath.md describes it, with none of
// the package's code, so a change to the format fails its tests.
type manualDialer struct {
	*rig
	t      *testing.T
	l      *conn.Listener
	secret []byte
}

func newManualDialer(t *testing.T, r *rig) *manualDialer {
	return &manualDialer{rig: r, t: t, l: r.Listener(t)}
}

func (m *manualDialer) dial(rail int, kind uint8, token []byte) (*stream.Conn, error) {
	p := m.a.Providers()[0].(verbs.Provider)
	remote := netip.AddrPortFrom(m.b.Port(rail).Addr(), m.l.Addr().(*net.TCPAddr).AddrPort().Port())
	path, err := p.Route(m.t.Context(), verbs.Query{Remote: remote})
	require.NoError(m.t, err)
	s, err := stream.Dial(m.t.Context(), p, path, stream.Config{Extension: stream.Extension{Kind: kind, Token: [16]byte(token)}})
	if err == nil {
		m.t.Cleanup(s.Abort)
	}
	return s, err
}

// offer proposes two paths, in a version that does not exist yet.
func (m *manualDialer) offer() (*stream.Conn, error) {
	token := append([]byte{7, 0, 2, 0}, "twelve bytes"...)
	s, err := m.dial(0, 1, token)
	if err == nil {
		answer := s.Peer().Extension
		require.EqualValues(m.t, 1, answer.Kind)
		require.EqualValues(m.t, 2, answer.Token[0], "version")
		m.secret = slices.Concat(token, answer.Token[:])
	}
	return s, err
}

// open returns the first path of a connection that has been accepted.
func (m *manualDialer) open() (*stream.Conn, *conn.Conn) {
	s, err := m.offer()
	require.NoError(m.t, err)
	m.send(s, frame{})
	return s, conntest.Accept(m.t, m.l)
}

func (m *manualDialer) mac(parts ...[]byte) []byte {
	h := hmac.New(sha256.New, m.secret)
	h.Write(slices.Concat(parts...))
	return h.Sum(nil)
}

func (m *manualDialer) token(index, number byte) []byte {
	fields := slices.Concat(m.mac([]byte("id"))[:4], []byte{index, 0, 0, 0, number})
	return append(fields, m.mac([]byte("join"), fields)[:7]...)
}

func (m *manualDialer) proof(role string, token []byte, s *stream.Conn) []byte {
	challenge := s.Peer().Extension.Token
	return m.mac([]byte(role), token, challenge[:])[:16]
}

// join adds the second path, and returns it with the proof that it sent.
func (m *manualDialer) join(token []byte) (*stream.Conn, []byte) {
	s, err := m.dial(1, 2, token)
	require.NoError(m.t, err)
	require.EqualValues(m.t, 2, s.Peer().Extension.Kind)
	proof, answer := m.proof("dialer", token, s), make([]byte, 16)
	_, err = s.Write(proof)
	require.NoError(m.t, err)
	_, err = io.ReadFull(s, answer)
	require.NoError(m.t, err)
	require.Equal(m.t, m.proof("listener", token, s), answer)
	return s, proof
}

type frame struct {
	Flags, Doubts    uint8
	_                uint16
	Length           uint32
	Offset, Received uint64
	Window, Seen     uint32
}

const (
	flagAnswer = 1 << iota
	flagUrgent
	flagEnd
	flagClosed
	flagDone
	flagReset
)

func (m *manualDialer) send(s *stream.Conn, f frame, data ...byte) {
	if s.Peer().Extension.Kind == 2 {
		f.Seen += 16 // the listener's proof
	}
	b, err := binary.Append(nil, binary.BigEndian, f)
	require.NoError(m.t, err)
	_, err = s.Write(append(b, data...))
	require.NoError(m.t, err)
}

func (m *manualDialer) sendData(s *stream.Conn, offset uint64, data string) {
	m.send(s, frame{Flags: flagAnswer, Length: uint32(len(data)), Offset: offset}, []byte(data)...)
}

// expect skips frames until one is wanted, and returns that with its data.
func (m *manualDialer) expect(s *stream.Conn, wanted func(frame) bool) (frame, string) {
	require.NoError(m.t, s.SetReadDeadline(time.Now().Add(time.Second)))
	for {
		var f frame
		require.NoError(m.t, binary.Read(s, binary.BigEndian, &f))
		data := make([]byte, f.Length)
		_, err := io.ReadFull(s, data)
		require.NoError(m.t, err)
		if wanted(f) {
			return f, string(data)
		}
	}
}
