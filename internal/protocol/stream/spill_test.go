package stream

import (
	"bytes"
	"io"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The window fills while a Read is there, and nothing arrives after it has left.
func TestSpillsAfterAShortRead(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := openPair(t, a, b, extensionVersion, Config{})
		require.NoError(t, client.SetWriteDeadline(time.Now().Add(time.Hour)))
		var writing sync.WaitGroup
		writing.Go(func() {
			_, err := client.Write(randomBytes(guaranteedBuffer))
			assert.NoError(t, err)
		})
		r, w := io.Pipe()
		time.AfterFunc(time.Second, func() { r.Close() })
		_, _, err := server.CopyTo(w)
		require.ErrorIs(t, err, io.ErrClosedPipe)
		writing.Wait()
	})
}

func TestSpillsThenBlocks(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := openPair(t, a, b, extensionVersion, Config{})
		data := randomBytes(1 << 20)
		for i := range 2000 {
			_, err := client.Write(data[i : i+1])
			require.NoError(t, err)
		}
		require.NoError(t, client.SetWriteDeadline(time.Now().Add(time.Hour)))
		n, err := client.Write(data[2000:])
		require.Equal(t, os.ErrDeadlineExceeded, err)
		require.GreaterOrEqual(t, 2000+n, guaranteedBuffer)
		require.Less(t, 2000+n, guaranteedBuffer+2*baseWindow)
		require.Positive(t, client.Stats().WriteStalls)

		require.NoError(t, client.Close())
		got, err := io.ReadAll(server)
		require.NoError(t, err)
		require.True(t, bytes.Equal(data[:2000+n], got))
	})
}

func TestADistantPeerWritesTheGuaranteedBufferInFewRoundTrips(t *testing.T) {
	const roundTrip = 300 * time.Millisecond
	onModels(t, func(t *testing.T, a, b *modelQP) {
		a.wire.shape(roundTrip, 0)
		client, _ := openPair(t, a, b, extensionVersion, Config{})
		require.NoError(t, client.SetWriteDeadline(time.Now().Add(4*roundTrip)))
		_, err := client.Write(randomBytes(guaranteedBuffer))
		require.NoError(t, err)
	})
}
