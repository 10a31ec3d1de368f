package softiwarp

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A piecewiseReader returns its input in pieces of the given sizes, and then fails with end.
type piecewiseReader struct {
	input, sizes []byte
	end          error
	// eager makes the last piece come with the error.
	eager bool
	// pieces holds the number of bytes that had been read at the end of each piece.
	pieces []int
	read   int
}

func (r *piecewiseReader) Read(b []byte) (int, error) {
	if len(r.sizes) > 0 {
		b = b[:min(len(b), int(r.sizes[0]))]
		r.sizes = r.sizes[1:]
	}
	n := copy(b, r.input[r.read:])
	r.read += n
	r.pieces = append(r.pieces, r.read)
	if r.read == len(r.input) && (r.eager || n == 0) {
		return n, r.end
	}
	return n, nil
}

// FuzzClassify checks that the result depends only on what a client sends, and not on
// how that is cut up, and that no read follows the one which settles it.
func FuzzClassify(f *testing.F) {
	const key = "MPA ID Req Frame"
	inputs := []string{"", "M", key[:15], key, key + "\x40\x01\x00\x00", "MPA ID Rep Frame", "GET / HTTP/1.1\r\n"}
	for _, input := range inputs {
		for end := range uint8(6) {
			f.Add([]byte(input), []byte{1, 0, 3}, end)
		}
	}
	ends := []error{io.EOF, os.ErrDeadlineExceeded, net.ErrClosed}
	f.Fuzz(func(t *testing.T, input, sizes []byte, end uint8) {
		r := &piecewiseReader{input: input, sizes: sizes, end: ends[end%3], eager: end%6 >= 3}
		whyPlain, err := classify(r)
		require.LessOrEqual(t, r.read, len(key))
		for _, n := range r.pieces[:len(r.pieces)-1] {
			require.Equal(t, key[:n], string(input[:n]), "it read on after a difference")
		}
		var wantWhy, wantErr error
		switch {
		case bytes.HasPrefix(input, []byte(key)):
		case !strings.HasPrefix(key, string(input)):
			wantWhy = errOtherBytes
		case end%3 == 0:
			wantWhy = errEndedEarly
		case end%3 == 1:
			wantWhy = errNoKeyYet
		default:
			wantErr = net.ErrClosed
		}
		require.Equal(t, wantWhy, whyPlain)
		require.Equal(t, wantErr, err)
	})
}

// listenForPlain returns a listener, and a channel that gets the connections that it passes on.
func listenForPlain(t *testing.T, tcp verbs.TCPConfig, halfOpenLimit int) (verbs.Listener, <-chan verbs.PlainConn) {
	passed := make(chan verbs.PlainConn, 64)
	tcp.Plain = func(_ context.Context, c verbs.PlainConn) {
		t.Cleanup(func() { c.Conn.Close() })
		passed <- c
	}
	l, err := New(Config{}).listen(netip.AddrPortFrom(loopback, 0), verbs.ListenConfig{TCP: tcp}, halfOpenLimit)
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	return l, passed
}

func TestAPlainClientsSocketIsUntouched(t *testing.T) {
	if !canPeek {
		t.Skip("this system cannot leave input in a socket")
	}
	l, passed := listenForPlain(t, verbs.TCPConfig{PlainWait: time.Hour}, maxHalfOpen)
	dialRaw(t, l).transmit([]byte("MULTI\r\n"))
	c := <-passed
	require.IsType(t, &net.TCPConn{}, c.Conn)
	require.Empty(t, c.Unread)
	got := make([]byte, 7)
	_, err := io.ReadFull(c.Conn, got)
	require.NoError(t, err)
	require.Equal(t, "MULTI\r\n", string(got))
}

// The listener has not run for longer than its wait, as in a process that was paused.
func TestARequestThatHasArrivedIsNeverTakenForSilence(t *testing.T) {
	if !canPeek {
		t.Skip("this system cannot see into a socket")
	}
	tcp, err := net.Listen("tcp", netip.AddrPortFrom(loopback, 0).String())
	require.NoError(t, err)
	c, err := net.Dial("tcp", tcp.Addr().String())
	require.NoError(t, err)
	defer c.Close()
	_, err = c.Write(handshake("Req", 0, 1))
	require.NoError(t, err)
	time.Sleep(20 * time.Millisecond)

	l, passed := listenForPlain(t, verbs.TCPConfig{Adopted: tcp, PlainWait: -time.Hour}, maxHalfOpen)
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	r, err := l.Next(ctx)
	require.NoError(t, err)
	require.NoError(t, r.Reject(nil))
	require.Empty(t, passed)
}

func TestAnEvictedClientIsPlainUnlessItHasSentTheKey(t *testing.T) {
	t.Parallel()
	l, passed := listenForPlain(t, verbs.TCPConfig{PlainWait: time.Hour}, 1)
	halfSpoken, silent := dialRaw(t, l), dialRaw(t, l)
	halfSpoken.transmit(handshake("Req", 0, 1)[:18])
	dialRaw(t, l)
	halfSpoken.expectEnd()
	require.Equal(t, silent.LocalAddr().String(), (<-passed).Conn.RemoteAddr().String())
}
