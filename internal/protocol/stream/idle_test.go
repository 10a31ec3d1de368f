package stream

import (
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestWindowGrownAfterTheEndIsFreed(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := openPair(t, a, b, extensionVersion, Config{})
		base := b.domain.registered()
		_, err := client.Write(randomBytes(guaranteedBuffer))
		require.NoError(t, err)
		require.NoError(t, client.CloseWrite())
		time.Sleep(3 * idlePeriod)
		_, err = io.ReadAll(server)
		require.NoError(t, err)
		time.Sleep(3 * idlePeriod)
		require.Equal(t, base, b.domain.registered())
		require.Zero(t, heapBudget.holders.Load())
	})
}

func TestWindowGrowsAndIsTakenBack(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := openPair(t, a, b, extensionVersion, Config{MaxWindow: 1 << 20})
		base := a.domain.registered()
		require.LessOrEqual(t, base, 40<<10)
		for range 2 {
			transfer(t, client, server, 4<<20)
			require.Equal(t, 1<<20, server.Stats().Window)
			time.Sleep(3 * idlePeriod)
			require.Equal(t, base, a.domain.registered())
			require.Equal(t, base, b.domain.registered())
			require.Zero(t, heapBudget.holders.Load())
		}
	})
}
