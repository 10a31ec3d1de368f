//go:build unix

package conntest

import (
	"bytes"
	"cmp"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
)

func checkRawConn(t *testing.T, s Setup) {
	t.Run("PoolCheck", func(t *testing.T) { checkPoolCheck(t, s) })
	t.Run("Transfer", func(t *testing.T) { checkRawTransfer(t, s) })
	t.Run("Waits", func(t *testing.T) { checkRawWaits(t, s) })
}

func rawConn(tb testing.TB, c syscall.Conn) syscall.RawConn {
	raw, err := c.SyscallConn()
	require.NoError(tb, err)
	return raw
}

// peek looks at up to size bytes of fd. Its error is nil if there are none yet.
func peek(fd uintptr, size int) (string, error) {
	buf := make([]byte, size)
	n, _, err := syscall.Recvfrom(int(fd), buf, syscall.MSG_PEEK)
	switch {
	case err == syscall.EAGAIN:
		return "", nil
	case err != nil:
		return "", err
	case n == 0:
		return "", io.EOF
	}
	return string(buf[:n]), nil
}

// PoolCheck looks at c without waiting, as a connection pool does before it reuses one.
// It returns the next byte, if there is one.
func PoolCheck(tb testing.TB, c syscall.Conn) (next string, err error) {
	rawErr := rawConn(tb, c).Read(func(fd uintptr) bool {
		next, err = peek(fd, 1)
		return true
	})
	return next, cmp.Or(rawErr, err)
}

// AwaitPeek waits until size bytes of c can be looked at, or its end.
func AwaitPeek(tb testing.TB, c syscall.Conn, size int) (next string, err error) {
	rawErr := rawConn(tb, c).Read(func(fd uintptr) bool {
		next, err = peek(fd, size)
		return err != nil || len(next) == size
	})
	return next, cmp.Or(rawErr, err)
}

func checkPoolCheck(t *testing.T, s Setup) {
	client, server := boundPair(t, s)
	next, err := PoolCheck(t, client)
	require.NoError(t, err)
	require.Empty(t, next)

	send(t, server, "push")
	require.NoError(t, server.Close())
	_, err = AwaitPeek(t, client, 1)
	require.NoError(t, err)
	next, err = PoolCheck(t, client)
	require.NoError(t, err)
	require.Equal(t, "p", next)

	RequireStream(t, client, []byte("push"))
	_, err = PoolCheck(t, client)
	require.Same(t, io.EOF, err)

	require.NoError(t, client.Close())
	_, err = PoolCheck(t, client)
	require.ErrorIs(t, err, net.ErrClosed)
	require.IsType(t, &net.OpError{}, err)
}

// checkRawTransfer moves a stream through descriptors alone.
func checkRawTransfer(t *testing.T, s Setup) {
	client, server := boundPair(t, s)
	data := Bytes(10, 300_000) // more than a Unix socket holds
	writer := rawConn(t, client)
	var g errgroup.Group
	g.Go(func() error {
		defer client.Close()
		rest := data
		var err error
		rawErr := writer.Write(func(fd uintptr) bool {
			for len(rest) > 0 {
				var n int
				if n, err = syscall.Write(int(fd), rest); err != nil {
					return err != syscall.EAGAIN
				}
				rest = rest[n:]
			}
			return true
		})
		return cmp.Or(rawErr, err)
	})

	var got []byte
	buf := make([]byte, 50_001)
	for n := -1; n != 0; got = append(got, buf[:n]...) {
		var err error
		require.NoError(t, rawConn(t, server).Read(func(fd uintptr) bool {
			n, err = syscall.Read(int(fd), buf)
			return err != syscall.EAGAIN
		}))
		require.NoError(t, err)
	}
	require.NoError(t, g.Wait())
	require.True(t, bytes.Equal(data, got), "the bytes differ")
}

func checkRawWaits(t *testing.T, s Setup) {
	client, server := boundPair(t, s)
	send(t, server, "GET")
	_, err := AwaitPeek(t, client, 3)
	require.NoError(t, err)

	require.NoError(t, client.SetReadDeadline(time.Now().Add(2*time.Millisecond)))
	_, err = AwaitPeek(t, client, 5)
	require.Equal(t, os.ErrDeadlineExceeded, err.(*net.OpError).Err) //nolint:errorlint // nothing may wrap it
	bound(t, client)

	var got string
	require.NoError(t, rawConn(t, client).Read(func(fd uintptr) bool {
		if got == "" {
			send(t, server, " /")
		}
		got, err = peek(fd, 5)
		return err != nil || len(got) == 5
	}))
	require.Equal(t, "GET /", got)
}
