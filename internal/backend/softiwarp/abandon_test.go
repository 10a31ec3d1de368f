package softiwarp

import (
	"context"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
)

func TestACancelledDialClosesOnlyAfterTheReply(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	cfg := conformance.Config()
	cfg.FailureTimeout = time.Minute
	q := newActive(t, Config{}, addrOf(l.Addr()), cfg)
	ctx, cancel := context.WithCancel(t.Context())
	result := make(chan error)
	go func() {
		_, err := q.Connect(ctx, depths)
		result <- err
	}()
	c, err := l.Accept()
	require.NoError(t, err)
	defer c.Close()
	_, err = readHandshake(c, false)
	require.NoError(t, err)
	cancel()
	require.ErrorIs(t, <-result, context.Canceled)
	require.NoError(t, q.Close())

	require.NoError(t, c.SetReadDeadline(time.Now().Add(50*time.Millisecond)))
	_, err = c.Read(make([]byte, 1))
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)

	_, err = c.Write(handshake("Rep", rejected, 1))
	require.NoError(t, err)
	require.NoError(t, c.SetReadDeadline(time.Now().Add(maxAbandonedWait/2)))
	_, err = c.Read(make([]byte, 1))
	require.Equal(t, io.EOF, err)
}
