package stream

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestWindowOfAnOddSizeSettles(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := openPair(t, a, b, extensionVersion, Config{MaxWindow: 100_001})
		current := func() *chunkRing {
			server.driver.Lock()
			defer server.driver.Unlock()
			return server.in.window.current
		}
		transfer(t, client, server, 1<<20)
		settled := current()
		transfer(t, client, server, 1<<20)
		require.Same(t, settled, current())
	})
}

func TestWindowKeepsToItsShare(t *testing.T) {
	caps := models["infiniband"]
	caps.MemoryLimit = 4 << 20
	onModel(t, caps, 1, func(t *testing.T, a, b *modelQP) {
		client, server := openPair(t, a, b, extensionVersion, Config{})
		transfer(t, client, server, 8<<20)
		alone := server.Stats().Window
		require.Greater(t, alone, 128<<10)
		require.LessOrEqual(t, pinnedBudget.used.Load(), caps.MemoryLimit/2)

		pinnedBudget.holders.Add(14)
		defer pinnedBudget.holders.Add(-14)
		transfer(t, client, server, 8<<20)
		require.LessOrEqual(t, server.Stats().Window, 128<<10)
	})
}

func TestCarriesOnWithoutMoreMemory(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		client, server := openPair(t, a, b, extensionVersion, Config{})
		a.domain.limit, b.domain.limit = a.domain.registered(), b.domain.registered()
		transfer(t, client, server, 1<<20)
		require.Less(t, server.Stats().Window, baseWindow)
	})
}

// A window that has just grown has two rings announced, and both may fill.
func TestUnreadDataKeepsToItsLimit(t *testing.T) {
	for _, window := range []int{MinWindow, 1<<20 + 1, DefaultMaxWindow, 5 << 20} {
		t.Run(fmt.Sprint(window), func(t *testing.T) {
			onModel(t, models["software"], 1, func(t *testing.T, a, b *modelQP) {
				client, server := openPair(t, a, b, extensionVersion, Config{MaxWindow: window})
				go writers["Write"](client, make([]byte, 1000))
				buf := make([]byte, 64<<10)
				for read := 0; read < window+guaranteedBuffer; {
					time.Sleep(time.Millisecond) // for the writer to block
					require.LessOrEqual(t, client.Stats().BytesSent, int64(read+window+guaranteedBuffer))
					n, err := server.Read(buf)
					require.NoError(t, err)
					read += n
				}
				require.Greater(t, server.Stats().Window, window*9/10)
			})
		})
	}
}
