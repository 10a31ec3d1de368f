package multipath_test

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"errors"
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

// A manual dialer speaks the protocol as docs/multipath.md has it, with no code of
// the package's, and so holds the format still.
type manual struct {
	*rig
	t      *testing.T
	l      *conn.Listener
	secret []byte
}

func newManual(t *testing.T, r *rig) *manual { return &manual{rig: r, t: t, l: r.Listener(t)} }

func (m *manual) dial(rail int, kind uint8, token []byte) (*stream.Conn, error) {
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

// offer proposes two paths, in a version from the future.
func (m *manual) offer() (*stream.Conn, error) {
	token := append([]byte{7, 0, 2, 0}, "twelve bytes"...)
	s, err := m.dial(0, 1, token)
	if err == nil {
		answer := s.Peer().Extension
		require.EqualValues(m.t, 1, answer.Kind)
		require.EqualValues(m.t, 1, answer.Token[0], "version")
		m.secret = slices.Concat(token, answer.Token[:])
	}
	return s, err
}

// open returns the first path of a connection that has been accepted.
func (m *manual) open() (*stream.Conn, *conn.Conn) {
	s, err := m.offer()
	require.NoError(m.t, err)
	m.send(s, frame{})
	return s, conntest.Accept(m.t, m.l)
}

func (m *manual) mac(parts ...[]byte) []byte {
	h := hmac.New(sha256.New, m.secret)
	h.Write(slices.Concat(parts...))
	return h.Sum(nil)
}

func (m *manual) token(index, number byte) []byte {
	fields := slices.Concat(m.mac([]byte("id"))[:4], []byte{index, 0, 0, 0, number})
	return append(fields, m.mac([]byte("join"), fields)[:7]...)
}

func (m *manual) proof(role string, token []byte, s *stream.Conn) []byte {
	challenge := s.Peer().Extension.Token
	return m.mac([]byte(role), token, challenge[:])[:16]
}

// join adds the second path, and returns it with the proof that it took.
func (m *manual) join(token []byte) (*stream.Conn, []byte) {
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

func (m *manual) send(s *stream.Conn, f frame, data ...byte) {
	if s.Peer().Extension.Kind == 2 {
		f.Seen += 16 // the listener's proof
	}
	b, err := binary.Append(nil, binary.BigEndian, f)
	require.NoError(m.t, err)
	_, err = s.Write(append(b, data...))
	require.NoError(m.t, err)
}

func (m *manual) sendData(s *stream.Conn, offset uint64, data string) {
	m.send(s, frame{Flags: flagAnswer, Length: uint32(len(data)), Offset: offset}, []byte(data)...)
}

// expect skips frames until one is wanted, and returns that with its data.
func (m *manual) expect(s *stream.Conn, wanted func(frame) bool) (frame, string) {
	require.NoError(m.t, s.SetReadDeadline(time.Now().Add(time.Second)))
	for {
		var f frame
		require.NoError(m.t, binary.Read(s, binary.BigEndian, &f))
		data := make([]byte, f.Length)
		_, err := io.ReadFull(s, data)
		if require.NoError(m.t, err); wanted(f) {
			return f, string(data)
		}
	}
}

func requireRead(t *testing.T, c *conn.Conn, want string) {
	t.Helper()
	got := make([]byte, len(want))
	_, err := io.ReadFull(c, got)
	require.NoError(t, err)
	require.Equal(t, want, string(got))
}

func TestWireFormat(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		m := newManual(t, r)
		first, server := m.open()
		second, _ := m.join(m.token(1, 1))

		m.sendData(second, 4, "of order")
		m.sendData(first, 0, "out of")
		requireRead(t, server, "out of order")
		f, _ := m.expect(first, func(f frame) bool { return f.Received == 12 })
		require.Equal(t, frame{Flags: flagAnswer, Received: 12, Window: 256 << 10, Seen: 32 + 32 + 6}, f)
		f, _ = m.expect(second, func(f frame) bool { return f.Received == 12 })
		require.EqualValues(t, 16+32+8, f.Seen)

		_, err := server.Write([]byte("answer"))
		require.NoError(t, err)
		isData := func(f frame) bool { return f.Length > 0 }
		_, data := m.expect(first, isData)
		require.Equal(t, "answer", data)
		m.send(second, frame{Doubts: 1 << 0, Offset: 12, Received: 2})
		f, data = m.expect(second, isData)
		require.Equal(t, "swer", data)
		require.EqualValues(t, 2, f.Offset)

		m.send(second, frame{Flags: flagEnd | flagClosed, Offset: 12})
		m.expect(second, func(f frame) bool { return f.Flags&flagDone != 0 })
		m.send(second, frame{Flags: flagEnd | flagClosed | flagReset, Offset: 12})
		conntest.RequireStream(t, server, nil)
		require.NoError(t, server.Close())
	})
}

func TestImpossibleFramesEndTheConnection(t *testing.T) {
	for says, frames := range map[string][]frame{
		"past the limit of 262144":       {{Offset: 256 << 10, Length: 1}},
		"at offset 18446744073709551615": {{Offset: 1<<64 - 1, Length: 2}},
		"past the limit of 0":            {{Flags: flagEnd}, {Length: 1}},
		"acknowledged 1 bytes of 0":      {{Received: 1}},
		"more than was sent on a path":   {{Seen: 1 << 20}},
		"closed without ending":          {{Flags: flagClosed}},
		"contradicts what it sent":       {{Flags: flagEnd, Offset: 9}, {Flags: flagEnd, Offset: 8}},
	} {
		simulate(t, standby, func(t *testing.T, r *rig) {
			m := newManual(t, r)
			s, server := m.open()
			for _, f := range frames {
				m.send(s, f)
			}
			time.Sleep(10 * time.Millisecond)
			_, err := server.Write([]byte{0})
			require.ErrorIs(t, err, conn.ErrProtocol)
			require.ErrorContains(t, err, says)
		})
	}
}

func TestGapsAreLimited(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		m := newManual(t, r)
		first, server := m.open()
		second, _ := m.join(m.token(1, 1))
		for i := range uint64(258) {
			m.sendData(second, 2*i+1, "x")
		}
		time.Sleep(10 * time.Millisecond)
		require.ErrorContains(t, server.Info().Paths[1].Err, "too many gaps")
		m.sendData(first, 0, "y")
		requireRead(t, server, "yx")
	})
}

func TestJoinTakesTheSecret(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		m := newManual(t, r)
		_, server := m.open()
		used := m.token(1, 5)
		second, oldProof := m.join(used)

		refused := [][]byte{used, m.token(1, 4), m.token(2, 9), m.token(200, 9), make([]byte, 16)}
		for i := range used {
			guess := m.token(1, 6)
			guess[i] ^= 1
			refused = append(refused, guess)
		}
		for _, token := range refused {
			_, err := m.dial(1, 2, token)
			require.ErrorIs(t, err, conn.ErrRejected, "token %x", token)
			require.Same(t, stream.ErrJoin, stream.Refused(err))
		}

		// A good token that somebody else has used first gets no further than the
		// challenge, whatever they have overheard.
		thief, err := m.dial(1, 2, m.token(1, 6))
		require.NoError(t, err)
		_, err = thief.Write(oldProof)
		require.NoError(t, err)
		n, err := thief.Read(make([]byte, 1))
		require.Zero(t, n)
		require.ErrorIs(t, err, conn.ErrPeerLost)
		failures := r.listenLog.failed()
		require.Len(t, failures, len(refused)+1)
		require.ErrorContains(t, failures[len(refused)].Err, "does not know the connection's secret")

		require.Zero(t, server.Info().Paths[1].Rejoins)
		m.sendData(second, 0, "undisturbed")
		requireRead(t, server, "undisturbed")
		m.join(m.token(1, 7))
		require.Equal(t, 1, server.Info().Paths[1].Rejoins)
	})
}

func TestUnfinishedJoinsAreLimited(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		r.Listen.Backlog = 3
		m := newManual(t, r)
		for range r.Listen.Backlog {
			_, err := m.offer()
			require.NoError(t, err)
		}
		_, err := m.offer()
		require.ErrorIs(t, err, stream.ErrBacklog)

		for number := range byte(20) {
			_, err := m.dial(1, 2, m.token(1, 1+number))
			require.NoError(t, err)
		}
		time.Sleep(100 * time.Millisecond)
		require.Equal(t, 1, r.b.Port(1).Device().QueuePairs(), "joins in hand for one path")

		require.NoError(t, m.l.SetDeadline(time.Now().Add(11*time.Second)))
		_, err = m.l.Accept()
		require.Error(t, err, "an unconfirmed connection was accepted")
		require.Zero(t, r.queuePairs())
		m.open()
	})
}

func TestPeerWithoutTheExtension(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		addr := netip.AddrPortFrom(r.b.Port(0).Addr(), 7471)
		l, err := r.b.Providers()[0].(verbs.Provider).Listen(addr, verbs.ListenConfig{})
		require.NoError(t, err)
		defer l.Close()
		confirmed := make(chan *stream.Conn, 2)
		go func() {
			for req, err := l.Next(t.Context()); err == nil; req, err = l.Next(t.Context()) {
				hello, _ := stream.ParseHello(req.Params().PrivateData)
				if s, err := stream.Accept(t.Context(), req, hello, stream.Config{}); err == nil && s.AwaitCommit(t.Context()) == nil {
					confirmed <- s
				}
			}
		}()

		_, err = r.Dialer.Dial("rdma", addr.String())
		require.ErrorIs(t, err, errors.ErrUnsupported)
		require.ErrorContains(t, err, "cannot survive the failure of a port")

		r.Dialer.Paths = over(conn.PathPlan{}, r.routes(2)...)
		c, err := r.Dialer.Dial("rdma", addr.String())
		require.NoError(t, err)
		info := c.(*conn.Conn).Info()
		require.Nil(t, info.Paths)
		require.Equal(t, []string{"Paths: only one is used, since the peer cannot use several together"}, info.Unapplied)
		_, err = c.Write([]byte("plain"))
		require.NoError(t, err)
		require.NoError(t, c.Close())
		s := <-confirmed
		conntest.RequireStream(t, s, []byte("plain"))
		require.NoError(t, s.Close())
		require.Empty(t, confirmed)
	})
}
