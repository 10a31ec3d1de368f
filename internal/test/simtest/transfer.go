package simtest

import (
	"bytes"
	"fmt"
	"io"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
)

// Send writes data and ends the stream.
func Send(c *conn.Conn, data []byte) error {
	if err := conntest.WriteInPieces(c, data, 64<<10); err != nil {
		return err
	}
	return c.CloseWrite()
}

// Exchange sends n bytes each way at once, and closes both ends.
func Exchange(t *testing.T, client, server *conn.Conn, n int) {
	t.Helper()
	up, down := conntest.Bytes(1, n), conntest.Bytes(2, n)
	var g errgroup.Group
	g.Go(func() error { return Send(client, up) })
	g.Go(func() error { return Send(server, down) })
	g.Go(func() error { return expect(server, up) })
	g.Go(func() error { return expect(client, down) })
	require.NoError(t, g.Wait())
	g.Go(client.Close)
	g.Go(server.Close)
	require.NoError(t, g.Wait())
	require.NoError(t, conn.WaitForCloses(t.Context()))
}

// expect reads r to its end, and checks that it held want.
func expect(r io.Reader, want []byte) error {
	got, err := io.ReadAll(r)
	if err == nil && !bytes.Equal(got, want) {
		err = fmt.Errorf("got %d bytes that are not the %d that were sent", len(got), len(want))
	}
	return err
}

// Transfer is Exchange on a new connection.
func Transfer(t *testing.T, s conntest.Setup, n int) {
	t.Helper()
	client, server := s.Pair(t)
	Exchange(t, client, server, n)
}
