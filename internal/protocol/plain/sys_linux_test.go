package plain_test

import (
	"context"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/protocol/closing"
	"github.com/rdmaconn/rdmaconn/internal/protocol/plain"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

func option(t *testing.T, raw syscall.RawConn, level, name int) (value int) {
	var err error
	require.NoError(t, raw.Control(func(fd uintptr) { value, err = unix.GetsockoptInt(int(fd), level, name) }))
	require.NoError(t, err)
	return value
}

func TestKeepAliveFitsTheFailureTimeout(t *testing.T) {
	for _, test := range []struct {
		timeout, keepalive    time.Duration
		idle, interval, count int
		unapplied             int
	}{
		{0, 0, 4, 1, 6, 0},
		{time.Minute, 0, 24, 6, 6, 0},
		{24 * time.Hour, 0, 7200, 7200, 11, 0},
		{10 * time.Millisecond, 0, 1, 1, 2, 1},
		{0, 2 * time.Second, 2, 1, 8, 0},
		{0, time.Minute, 60, 1, 2, 0},
	} {
		near, _ := tcpPair(t)
		c := plain.New(near, nil, verbs.Options{FailureTimeout: test.timeout, Timers: qos.Timers{Keepalive: test.keepalive}})
		tcp := func(name int) int { return option(t, c.RawConn(), unix.IPPROTO_TCP, name) }
		require.Equal(t, []int{test.idle, test.interval, test.count, 0},
			[]int{tcp(unix.TCP_KEEPIDLE), tcp(unix.TCP_KEEPINTVL), tcp(unix.TCP_KEEPCNT), tcp(unix.TCP_USER_TIMEOUT)})
		require.Equal(t, time.Duration(test.idle)*time.Second, c.Info().Timers.Keepalive)
		require.Len(t, c.Info().Unapplied, test.unapplied)
	}
}

func TestOptionsReachTheSocket(t *testing.T) {
	s := plainSetup()
	s.Listen.Class = qos.Bulk
	s.Listen.Timers.Keepalive = -1
	_, c := s.Pair(t)
	raw, err := c.SyscallConn()
	require.NoError(t, err)
	require.True(t, c.Info().ClassApplied)
	require.Equal(t, int(qos.Bulk.TrafficClass()), option(t, raw, unix.IPPROTO_IP, unix.IP_TOS))
	require.Zero(t, option(t, raw, unix.SOL_SOCKET, unix.SO_KEEPALIVE))

	require.NoError(t, c.SetKeepAlive(true))
	require.NoError(t, c.SetKeepAlivePeriod(time.Minute))
	require.NoError(t, c.SetNoDelay(false))
	require.NoError(t, c.SetReadBuffer(10_000))
	require.NoError(t, c.SetWriteBuffer(20_000))
	require.Equal(t, []int{1, 60, 0, 20_000, 40_000}, []int{
		option(t, raw, unix.SOL_SOCKET, unix.SO_KEEPALIVE),
		option(t, raw, unix.IPPROTO_TCP, unix.TCP_KEEPIDLE),
		option(t, raw, unix.IPPROTO_TCP, unix.TCP_NODELAY),
		option(t, raw, unix.SOL_SOCKET, unix.SO_RCVBUF), // Linux doubles both
		option(t, raw, unix.SOL_SOCKET, unix.SO_SNDBUF),
	})
	require.Equal(t, time.Minute, c.Info().Timers.Keepalive)
	require.Empty(t, c.Info().Unapplied)
}

type rawSource struct{ c *plain.Conn }

func (s rawSource) SyscallConn() (syscall.RawConn, error) { return s.c.RawConn(), nil }

func TestARawReadDoesNotPassOverUnreadBytes(t *testing.T) {
	for _, wrap := range []func(net.Conn) net.Conn{
		func(c net.Conn) net.Conn { return c },
		func(c net.Conn) net.Conn { return wrapper{c} },
	} {
		near, far := tcpPair(t)
		c := plain.New(wrap(near), []byte("GET"), verbs.Options{})
		write(t, far, []byte(" /"))
		require.NoError(t, far.Close())
		next, err := conntest.AwaitPeek(t, rawSource{c}, 5)
		require.NoError(t, err)
		require.Equal(t, "GET /", next)
		conntest.RequireStream(t, c, []byte("GET /"))
		_, err = conntest.AwaitPeek(t, rawSource{c}, 1)
		require.Same(t, io.EOF, err)
	}
}

// withFullPeer returns a connection that has output for which its peer has no room.
func withFullPeer(t *testing.T) (client, server *conn.Conn, written int) {
	t.Parallel()
	client, server = plainSetup().Pair(t)
	require.NoError(t, server.SetReadBuffer(64<<10))
	written = fill(t, client)
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, client.Flush(ctx), context.DeadlineExceeded)
	return client, server, written
}

func TestFlushAndCloseWithOutputWaiting(t *testing.T) {
	t.Run("Close leaves it to the kernel", func(t *testing.T) {
		client, server, written := withFullPeer(t)
		require.NoError(t, client.Close())
		conntest.RequireStream(t, server, make([]byte, written))
	})
	t.Run("a lingering Close waits for it", func(t *testing.T) {
		client, server, written := withFullPeer(t)
		require.NoError(t, client.SetLinger(60))
		var closer errgroup.Group
		closer.Go(client.Close)
		_, err := client.Read(make([]byte, 1))
		require.ErrorIs(t, err, net.ErrClosed)
		conntest.RequireStream(t, server, make([]byte, written))
		require.NoError(t, closer.Wait())
	})
	t.Run("SetLinger(0) discards it", func(t *testing.T) {
		client, server, _ := withFullPeer(t)
		require.NoError(t, client.SetLinger(0))
		require.ErrorContains(t, client.Close(), "may not have arrived")
		_, err := io.Copy(io.Discard, server)
		require.ErrorIs(t, err, conn.ErrPeerLost)
	})
	t.Run("Flush reports a reset", func(t *testing.T) {
		client, server, _ := withFullPeer(t)
		server.Abort()
		require.ErrorIs(t, client.Flush(t.Context()), conn.ErrPeerLost)
	})
}

func TestFlushEndsOnceThePeerHasClosed(t *testing.T) {
	client, server := plainSetup().Pair(t)
	require.NoError(t, server.Close())
	conntest.RequireStream(t, client, nil)
	write(t, client, []byte("goodbye"))
	require.NoError(t, client.Flush(t.Context()))
}

func TestLingerExpires(t *testing.T) {
	t.Parallel()
	near, far := tcpPair(t)
	require.NoError(t, far.SetReadBuffer(64<<10))
	fill(t, near)
	c := plain.New(near, nil, verbs.Options{})
	require.ErrorIs(t, c.CloseWith(closing.Options{Linger: time.Millisecond}), closing.ErrLingerExpired)
	_, err := io.Copy(io.Discard, far)
	require.ErrorIs(t, err, syscall.ECONNRESET)
}
