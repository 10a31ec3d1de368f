package stream

import (
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestReadBehindAStuckCopyObeysDeadlineAndAbort(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := openPair(t, a, b, extensionVersion, Config{})
		_, err := client.Write([]byte("x"))
		require.NoError(t, err)
		r, w := io.Pipe()
		defer r.Close()
		go server.CopyTo(w) //nolint:errcheck // it only has to hold the turn at reading
		time.Sleep(time.Second)

		require.NoError(t, server.SetReadDeadline(time.Now().Add(time.Second)))
		_, err = server.Read(make([]byte, 1))
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		require.NoError(t, server.SetReadDeadline(time.Time{}))
		time.AfterFunc(time.Second, server.Abort)
		_, err = server.Read(make([]byte, 1))
		require.ErrorIs(t, err, net.ErrClosed)
	})
}
