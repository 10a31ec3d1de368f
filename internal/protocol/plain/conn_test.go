package plain_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/protocol/plain"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestPromises(t *testing.T) {
	t.Parallel()
	client, server := plainSetup().Pair(t)
	require.Equal(t, []string{"tcp", "tcp"}, []string{client.Info().Network, server.Info().Network})
	conntest.Run(t, func(*testing.T) conntest.Setup { return plainSetup() })
}

func TestUnreadBytesComeFirstAndObeyDeadlines(t *testing.T) {
	near, far := tcpPair(t)
	c := plain.New(near, []byte("GET"), verbs.Options{})
	write(t, far, []byte(" /"))
	require.NoError(t, far.Close())
	require.NoError(t, c.SetReadDeadline(time.Unix(1, 0)))
	_, err := c.Read(make([]byte, 1))
	require.Equal(t, os.ErrDeadlineExceeded, err)
	require.NoError(t, c.SetReadDeadline(time.Time{}))
	conntest.RequireStream(t, iotest.OneByteReader(c), []byte("GET /"))
	require.EqualValues(t, 5, c.Stats().BytesReceived)
}

// TCP gives its error to one call, and shows the others an orderly end.
func TestAResetIsNeverAnEnd(t *testing.T) {
	s := plainSetup()
	l := s.Listener(t)
	read := func(c *conn.Conn) error {
		_, err := io.Copy(io.Discard, c)
		return err
	}
	writeForEver := func(c *conn.Conn) (err error) {
		for block := make([]byte, 64<<10); err == nil; {
			_, err = c.Write(block)
		}
		return err
	}
	requireLost := func(err error) {
		require.ErrorIs(t, err, conn.ErrPeerLost)
		require.ErrorIs(t, err, syscall.ECONNRESET)
		require.IsType(t, &net.OpError{}, err)
		require.NotErrorAs(t, errors.Unwrap(err), new(*net.OpError))
	}

	client := s.Dial(t, l)
	conntest.Accept(t, l).Abort()
	requireLost(writeForEver(client))
	requireLost(read(client))

	for range 20 {
		client, server := s.Dial(t, l), conntest.Accept(t, l)
		var writer, reader errgroup.Group
		writer.Go(func() error { return writeForEver(client) })
		reader.Go(func() error { return read(client) })
		_, err := server.Read(make([]byte, 1))
		require.NoError(t, err)
		server.Abort()
		require.Error(t, writer.Wait())
		requireLost(reader.Wait())
	}
}

func TestWrappers(t *testing.T) {
	t.Run("that gives its socket", func(t *testing.T) {
		near, far := tcpPair(t)
		c := plain.New(openWrapper{near}, nil, verbs.Options{})
		require.Empty(t, c.Info().Unapplied)
		_, err := c.WriteBuffers([][]byte{[]byte("a"), []byte("b")})
		require.NoError(t, err)
		require.NoError(t, c.CloseWrite())
		conntest.RequireStream(t, far, []byte("ab"))
	})
	t.Run("that hides it", func(t *testing.T) {
		near, far := tcpPair(t)
		c := plain.New(wrapper{near}, nil, verbs.Options{})
		require.Contains(t, c.Info().Unapplied[0], "FailureTimeout")
		_, readErr, writeErr := c.CopyFrom(bytes.NewReader([]byte("ab")))
		require.NoError(t, errors.Join(readErr, writeErr))
		require.ErrorIs(t, c.CloseWrite(), errors.ErrUnsupported)
		require.ErrorIs(t, c.Flush(t.Context()), errors.ErrUnsupported)
		require.NoError(t, c.Close())
		conntest.RequireStream(t, far, []byte("ab"))
	})
}

func TestOnUnanswered(t *testing.T) {
	for name, test := range map[string]struct {
		end  func(c *plain.Conn, far *net.TCPConn) error
		want int
	}{
		"closed":    {func(_ *plain.Conn, far *net.TCPConn) error { return far.Close() }, 1},
		"reset":     {func(_ *plain.Conn, far *net.TCPConn) error { return errors.Join(far.SetLinger(0), far.Close()) }, 1},
		"CloseRead": {func(c *plain.Conn, _ *net.TCPConn) error { return c.CloseRead() }, 0},
		"Close":     {func(c *plain.Conn, _ *net.TCPConn) error { return c.Close() }, 0},
		"deadline":  {func(c *plain.Conn, _ *net.TCPConn) error { return c.SetReadDeadline(time.Now()) }, 0},
		"answered": {func(_ *plain.Conn, far *net.TCPConn) error {
			_, err := far.Write([]byte("+"))
			return errors.Join(err, far.Close())
		}, 0},
	} {
		near, far := tcpPair(t)
		c, calls := plain.New(near, nil, verbs.Options{}), 0
		c.OnUnanswered(func() { calls++ })
		require.NoError(t, test.end(c, far))
		_, _ = io.ReadAll(c)
		_, _ = io.ReadAll(c)
		require.Equal(t, test.want, calls, name)
	}
}

func TestAPlainConnAllocatesNothing(t *testing.T) {
	client, server := plainSetup().Pair(t)
	buf := make([]byte, 2)
	bufs := net.Buffers{buf[:1], buf[1:]}
	require.Zero(t, testing.AllocsPerRun(100, func() {
		_, _ = client.Write(buf)
		_, _ = io.ReadFull(server, buf)
		_, _ = server.WriteBuffers(bufs)
		_, _ = io.ReadFull(client, buf)
	}))
	require.Equal(t, conn.Stats{BytesReceived: 202, BytesSent: 202}, client.Stats())
}
