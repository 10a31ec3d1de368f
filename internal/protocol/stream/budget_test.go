package stream

import (
	"bytes"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// The tests of many paused readers divide windows and budgets by this, to save memory.
const budgetScale = 16

// openDownload opens a stream with scaled limits, whose server is sent data without end.
func openDownload(t *testing.T, roundTrip time.Duration) (server *Conn) {
	a, b := newModelPair(t, models["software"], 1)
	a.wire.shape(roundTrip, 0)
	client, server := openPair(t, a, b, extensionVersion, Config{MaxWindow: DefaultMaxWindow / budgetScale})
	server.driver.Lock()
	defer server.driver.Unlock()
	server.account.activeLimit /= budgetScale
	server.account.totalLimit /= budgetScale
	go writers["Write"](client, make([]byte, 64<<10))
	return server
}

// downloadTime returns how long a new stream takes to carry ten windows.
func downloadTime(t *testing.T) time.Duration {
	server := openDownload(t, 20*time.Millisecond)
	defer server.Abort()
	start := time.Now()
	_, err := io.CopyN(io.Discard, server, 10*DefaultMaxWindow/budgetScale)
	require.NoError(t, err)
	return time.Since(start)
}

func pauseReaders(t *testing.T, n int) {
	for range n {
		_, err := io.CopyN(io.Discard, openDownload(t, 0), 6<<20/budgetScale)
		require.NoError(t, err)
	}
}

func TestPausedReadersDoNotSlowActiveOnes(t *testing.T) {
	onModel(t, models["software"], 1, func(t *testing.T, _, _ *modelQP) {
		alone := downloadTime(t)
		pauseReaders(t, 70)
		require.Less(t, downloadTime(t), 2*alone, "just after they have paused")
		require.Greater(t, heapBudget.used.Load(), int64(activeBudget/budgetScale*3/4))
		require.Less(t, downloadTime(t), alone*11/10)

		// With very many, windows get smaller step by step, and memory stays bounded.
		for range 4 {
			pauseReaders(t, 50)
			time.Sleep(idlePeriod / 2)
		}
		require.Less(t, downloadTime(t), 4*alone)
		require.Greater(t, heapBudget.used.Load(), int64(totalBudget/budgetScale/2))
		require.LessOrEqual(t, heapBudget.used.Load(), int64(totalBudget/budgetScale))
	})
}

func TestTheTotalBudgetHolds(t *testing.T) {
	onModel(t, models["software"], 1, func(t *testing.T, a, _ *modelQP) {
		const left = 100 << 10
		require.True(t, heapBudget.reservePaused(totalBudget-left))
		defer heapBudget.releasePaused(totalBudget - left)
		require.False(t, heapBudget.reservePaused(left+1))
		account := &newConn(a, new(Config)).account
		defer account.setActive(false)
		account.alloc(left+1, verbs.RemoteWrite, func(r *verbs.Region) { require.Nil(t, r) })
		account.alloc(left, verbs.RemoteWrite, account.free)
	})
}

func TestAPausedStreamGivesBackLockableMemory(t *testing.T) {
	caps := models["infiniband"]
	caps.MemoryLimit = 8 << 20
	onModel(t, caps, 1, func(t *testing.T, a, b *modelQP) {
		client, server := openPair(t, a, b, extensionVersion, Config{})
		data := randomBytes(4 << 20)
		got := make([]byte, len(data))
		go client.Write(data) //nolint:errcheck // the reader would hang
		_, err := io.ReadFull(server, got[:1<<20])
		require.NoError(t, err)
		require.Greater(t, pinnedBudget.used.Load(), int64(1<<20))

		time.Sleep(4 * idlePeriod)
		require.Zero(t, pinnedBudget.used.Load(), "at the reader, or at the blocked writer")
		require.Greater(t, heapBudget.paused.Load(), int64(guaranteedBuffer))
		_, err = io.ReadFull(server, got[1<<20:])
		require.NoError(t, err)
		require.True(t, bytes.Equal(data, got))
		require.Zero(t, heapBudget.used.Load())
	})
}
