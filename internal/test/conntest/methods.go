package conntest

import (
	"bytes"
	"io"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
)

// This file checks the methods that a Conn shares with a *net.TCPConn.

func send(t *testing.T, w io.Writer, text string) {
	t.Helper()
	_, err := io.WriteString(w, text)
	require.NoError(t, err)
}

func checkCloseRead(t *testing.T, s Setup) {
	client, server := boundPair(t, s)
	var blocked errgroup.Group
	blocked.Go(func() error {
		_, err := client.Read(make([]byte, 1))
		return err
	})
	require.NoError(t, client.CloseRead())
	require.Same(t, io.EOF, blocked.Wait())

	send(t, client, "still writing")
	require.NoError(t, client.CloseWrite())
	RequireStream(t, server, []byte("still writing"))
	require.NoError(t, client.Close())
	require.ErrorIs(t, client.CloseRead(), net.ErrClosed)
}

func checkSocketOptions(t *testing.T, s Setup) {
	client, server := boundPair(t, s)
	setAll := func() []error {
		return []error{
			client.SetNoDelay(true), client.SetKeepAlive(true), client.SetKeepAlivePeriod(time.Minute),
			client.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true}),
			client.SetReadBuffer(1 << 20), client.SetWriteBuffer(1 << 20), client.SetLinger(-1),
		}
	}
	for _, err := range setAll() {
		require.NoError(t, err)
	}
	send(t, client, "unharmed")
	require.NoError(t, client.Close())
	RequireStream(t, server, []byte("unharmed"))
	for _, err := range setAll() {
		require.ErrorIs(t, err, net.ErrClosed)
		require.IsType(t, &net.OpError{}, err)
	}
}

// checkFileCopy goes through package os, which looks for a descriptor to splice.
func checkFileCopy(t *testing.T, s Setup) {
	client, server := boundPair(t, s)
	data := Bytes(9, 100_000)
	in, out := filepath.Join(t.TempDir(), "in"), filepath.Join(t.TempDir(), "out")
	require.NoError(t, os.WriteFile(in, data, 0o600))
	source, err := os.Open(in)
	require.NoError(t, err)
	defer source.Close()
	sink, err := os.Create(out)
	require.NoError(t, err)
	defer sink.Close()

	var g errgroup.Group
	g.Go(func() error {
		defer client.Close()
		_, err := io.Copy(client, source)
		return err
	})
	_, err = io.CopyN(sink, server, 1000)
	require.NoError(t, err)
	_, err = io.Copy(sink, server)
	require.NoError(t, err)
	require.NoError(t, g.Wait())
	got, err := os.ReadFile(out)
	require.NoError(t, err)
	require.True(t, bytes.Equal(data, got), "the bytes differ")
	require.EqualValues(t, len(data), client.Stats().BytesSent)
	require.EqualValues(t, len(data), server.Stats().BytesReceived)
}
