//go:build unix

package conn_test

import (
	"errors"
	"io"
	"net"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/pathsel"
	"github.com/rdmaconn/rdmaconn/qos"
)

// withEachKindOfStream runs test in virtual time, on each transport that has no socket.
func withEachKindOfStream(t *testing.T, test func(t *testing.T, h *twoHosts, client, server *conn.Conn)) {
	for name, need := range map[string]string{"single": "", "paced": "rate<=8Mbps", "multipath": "survive=port"} {
		t.Run(name, func(t *testing.T) {
			withTwoHosts(t, 2, func(t *testing.T, h *twoHosts) {
				requirements, err := qos.ParseRequirements(need)
				require.NoError(t, err)
				h.Dialer.Paths, h.Address = pathsel.Require(requirements), "0.0.0.0:7471"
				l := h.Listener(t)
				client, err := h.Dialer.DialStream(t.Context(), "rdma", h.b.Port(0).Addr().String()+":7471")
				require.NoError(t, err)
				defer client.Abort()
				server := conntest.Accept(t, l)
				defer server.Abort()
				test(t, h, client, server)
			})
		})
	}
}

func rawOf(t *testing.T, c *conn.Conn) syscall.RawConn {
	raw, err := c.SyscallConn()
	require.NoError(t, err)
	return raw
}

func TestPoolCheckSeesAnIdleStreamEnd(t *testing.T) {
	withEachKindOfStream(t, func(t *testing.T, _ *twoHosts, client, server *conn.Conn) {
		time.Sleep(time.Second)
		start := time.Now()
		_, err := conntest.PoolCheck(t, client)
		require.NoError(t, err)
		require.Zero(t, time.Since(start), "the check waited")

		require.NoError(t, server.Close())
		time.Sleep(handshake)
		_, err = conntest.PoolCheck(t, client)
		require.Same(t, io.EOF, err)
	})
}

func TestPoolCheckTellsALostPeerFromAnEnd(t *testing.T) {
	withEachKindOfStream(t, func(t *testing.T, _ *twoHosts, client, server *conn.Conn) {
		_, err := server.Write([]byte("half"))
		require.NoError(t, err)
		require.NoError(t, server.Flush(t.Context()))
		server.Abort()
		time.Sleep(handshake)
		_, err = conntest.AwaitPeek(t, client, 5)
		requireFatal(t, err, "raw-read", conn.ErrPeerLost)

		_, err = io.ReadFull(client, make([]byte, 4))
		require.NoError(t, err)
		_, err = conntest.PoolCheck(t, client)
		requireFatal(t, err, "raw-read", conn.ErrPeerLost)
	})
}

// Older pools check by reading a byte, which must then be gone, as from a socket.
func TestARawReadTakesItsBytesFromTheStream(t *testing.T) {
	withEachKindOfStream(t, func(t *testing.T, _ *twoHosts, client, server *conn.Conn) {
		_, err := server.Write([]byte("+OK"))
		require.NoError(t, err)
		require.NoError(t, server.Close())
		first := make([]byte, 1)
		var writeErr error
		require.NoError(t, rawOf(t, client).Read(func(fd uintptr) bool {
			_, err = syscall.Read(int(fd), first)
			_, writeErr = syscall.Write(int(fd), first)
			return true
		}))
		require.NoError(t, err)
		require.Equal(t, "+", string(first))
		require.Equal(t, syscall.EPIPE, writeErr, "a write must not vanish")
		conntest.RequireStream(t, client, []byte("OK"))
	})
}

func TestBlockedReadsEndWithCloseReadAndClose(t *testing.T) {
	withEachKindOfStream(t, func(t *testing.T, _ *twoHosts, client, server *conn.Conn) {
		var read, rawRead errgroup.Group
		read.Go(func() error {
			_, err := client.Read(make([]byte, 1))
			return err
		})
		synctest.Wait()
		require.NoError(t, client.CloseRead())
		require.Same(t, io.EOF, read.Wait())
		_, err := server.Write([]byte("late"))
		require.NoError(t, err)
		time.Sleep(handshake)
		conntest.RequireStream(t, client, []byte("late"))

		raw := rawOf(t, server)
		rawRead.Go(func() error { return raw.Read(func(uintptr) bool { return false }) })
		synctest.Wait()
		require.NoError(t, server.Close())
		require.ErrorIs(t, rawRead.Wait(), net.ErrClosed)
	})
}

func TestRawCallsThatCannotWorkFail(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		client, server := h.Pair(t)
		raw, never := rawOf(t, client), func(uintptr) bool { return false }
		err := raw.Control(func(uintptr) { t.Error("there is no socket to control") })
		requireFatal(t, err, "raw-control", errors.ErrUnsupported)
		require.ErrorIs(t, raw.Write(never), io.ErrNoProgress)

		data := conntest.Bytes(1, 100_000)
		_, err = server.Write(data)
		require.NoError(t, err)
		require.NoError(t, server.Close())
		require.ErrorIs(t, raw.Read(never), io.ErrNoProgress)
		conntest.RequireStream(t, client, data)
		require.Same(t, io.EOF, raw.Read(never))
	})
}

// Package net offers any syscall.Conn to sendfile, and must not take a lent socket's
// emptiness for the end of the stream.
func TestTCPReadsFromAStream(t *testing.T) {
	client, server := softwareIWARP().Pair(t)
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	out, err := net.Dial("tcp", l.Addr().String())
	require.NoError(t, err)
	in, err := l.Accept()
	require.NoError(t, err)
	defer in.Close()

	data := conntest.Bytes(2, 100_000)
	var g errgroup.Group
	g.Go(func() error {
		defer out.Close()
		_, err := io.CopyN(out, server, int64(len(data)))
		return err
	})
	_, err = client.Write(data)
	require.NoError(t, err)
	conntest.RequireStream(t, in, data)
	require.NoError(t, g.Wait())
}

func BenchmarkPoolCheck(b *testing.B) {
	client, _ := softwareIWARP().Pair(b)
	raw, err := client.SyscallConn()
	require.NoError(b, err)
	buf := make([]byte, 1)
	check := func(fd uintptr) bool {
		_, _, err = syscall.Recvfrom(int(fd), buf, syscall.MSG_PEEK)
		return true
	}
	for b.Loop() {
		if rawErr := raw.Read(check); rawErr != nil || err != syscall.EAGAIN {
			b.Fatal(rawErr, err)
		}
	}
}
