package softiwarp

import (
	"bytes"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/internal/wire/mpa"
)

var portCheckBytes = []byte("MPA ID Req Frame\xc0\x01\x00\x08check \r\n")

// startCheck checks a port whose server is the returned peer.
func startCheck(t *testing.T, timeout time.Duration) (*rawPeer, <-chan error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	result := make(chan error, 1)
	go func() {
		q := verbs.Query{Remote: addrOf(l.Addr())}
		result <- Provider{}.CheckPort(t.Context(), q, verbs.Options{FailureTimeout: timeout})
	}()
	c, err := l.Accept()
	return newRawPeer(t, c, err), result
}

func TestWhatAPortCheckFinds(t *testing.T) {
	for name, c := range map[string]struct {
		answer []byte
		want   error
	}{
		"Rejection":  {handshake("Rep", rejected, 1), nil},
		"Acceptance": {handshake("Rep", markers, 1), nil},
		"Redis":      {[]byte("-ERR unknown command"), verbs.ErrOtherProtocol},
		"Echo":       {portCheckBytes, verbs.ErrOtherProtocol},
		"Nothing":    {nil, verbs.ErrHungUp},
	} {
		t.Run(name, func(t *testing.T) {
			p, result := startCheck(t, time.Hour)
			p.expect(portCheckBytes)
			p.transmit(c.answer)
			if c.answer == nil { // after an answer, the check may have reset the connection already
				require.NoError(t, p.CloseWrite())
			}
			require.ErrorIs(t, <-result, c.want)
		})
	}
}

func TestAPortCheckEndsItsStreamAndThenGivesUp(t *testing.T) {
	t.Parallel()
	p, result := startCheck(t, 200*time.Millisecond)
	p.expect(portCheckBytes)
	p.expectEnd()
	require.ErrorIs(t, <-result, verbs.ErrSilent)
}

func TestAListenerAnswersAPortCheckAndReportsNothing(t *testing.T) {
	var dropped atomic.Int64
	l := listen(t, Config{}, verbs.ListenConfig{Dropped: func(netip.AddrPort, error) { dropped.Add(1) }})
	require.NoError(t, Provider{}.CheckPort(t.Context(), verbs.Query{Remote: l.Addr()}, verbs.Options{}))

	// A listener that was paused finds the end of the stream waiting behind the check.
	p := dialRaw(t, l)
	p.transmit(portCheckBytes)
	require.NoError(t, p.CloseWrite())
	reply, err := readHandshake(p, true)
	require.NoError(t, err)
	require.True(t, reply.Reject)
	p.expectEnd()
	require.Zero(t, dropped.Load())
}

func TestAReadThatIsLateStillLooks(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	c, err := net.Dial("tcp", l.Addr().String())
	newRawPeer(t, c, err).transmit([]byte("ab"))
	accepted, err := l.Accept()
	require.NoError(t, err)
	defer accepted.Close()
	b := make([]byte, 1)
	_, err = accepted.Read(b) // both bytes have then arrived
	require.NoError(t, err)

	_, err = checkReader{accepted, time.Now().Add(-time.Second)}.Read(b)
	require.NoError(t, err)
	require.Equal(t, "b", string(b))
}

func TestAServerThatMayBePlainGetsOneLineAndNoTerminate(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	cfg := conformance.Config()
	cfg.MayBePlain = true
	done := startConnect(t, newActive(t, Config{}, addrOf(l.Addr()), cfg))
	c, err := l.Accept()
	p := newRawPeer(t, c, err)
	req, err := readHandshake(p, false)
	require.NoError(t, err)
	require.Equal(t, "\r\n", string(req.PrivateData))
	p.transmit([]byte("+OK\r\n"))
	require.ErrorIs(t, (<-done).err, verbs.ErrOtherProtocol)
	p.expectEnd()
}

func FuzzEndLine(f *testing.F) {
	f.Add([]byte("hello"))
	f.Add([]byte("\nFLUSHALL"))
	f.Add(make([]byte, 4)) // with a line end, the length is '\n'
	f.Add(make([]byte, maxPrivateData))
	f.Fuzz(func(t *testing.T, data []byte) {
		data = data[:min(len(data), maxPrivateData)]
		req := Config{}.newRequest(verbs.Params{PrivateData: slices.Clone(data)})
		before := bytes.Count(req.Append(nil), []byte("\n"))
		endLine(&req)
		wire := req.Append(nil)
		require.LessOrEqual(t, bytes.Count(wire, []byte("\n")), max(before, 1), "a second line could be a command")
		parsed, err := mpa.ParseHandshake(wire, false)
		require.NoError(t, err)
		require.True(t, bytes.HasPrefix(parsed.PrivateData, data))
	})
}

// FuzzAnswerToACheck requires that only bytes which begin no Reply count as another protocol.
func FuzzAnswerToACheck(f *testing.F) {
	f.Add(handshake("Rep", rejected, 1))
	f.Add(handshake("Rep", crcAndEnhanced, 2))
	f.Add([]byte("MPA ID Rep Frame\x00\x01\xff\xff"))
	f.Add([]byte("MPA ID Re"))
	f.Add([]byte("HTTP/1.1 400 \x1b[2J"))
	f.Fuzz(func(t *testing.T, answer []byte) {
		const key = "MPA ID Rep Frame"
		var received bytes.Buffer
		_, err := readHandshake(io.TeeReader(bytes.NewReader(answer), &received), true)
		if errors.Is(err, mpa.ErrMalformed) {
			err = markOtherProtocol(notAReply(received.Bytes(), err), received.Bytes())
			require.NotContains(t, err.Error(), "\x1b")
		}
		differs := !strings.HasPrefix(key, string(answer[:min(len(answer), len(key))]))
		require.Equal(t, differs, errors.Is(err, verbs.ErrOtherProtocol))
	})
}
