package stream

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestALongWriteIsReadableAsItArrives(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := openPair(t, a, b, extensionVersion, Config{})
		transfer(t, client, server, 2<<20)
		require.Equal(t, DefaultMaxWindow, server.Stats().Window)
		a.wire.shape(time.Millisecond, 400e3/8)
		data := make([]byte, 1e6)
		go client.Write(data) //nolint:errcheck // the reader would time out
		buf := make([]byte, len(data))
		for left := len(data); left > 0; {
			require.NoError(t, server.SetReadDeadline(time.Now().Add(3*time.Second)))
			n, err := server.Read(buf)
			require.NoError(t, err)
			left -= n
		}
	})
}
