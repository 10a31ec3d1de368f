package softiwarp

import (
	"errors"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestIdleConnectionsAreSmall(t *testing.T) {
	const pairs, receives, limit = 100, 128, 16 << 10
	l := listen(t, Config{}, verbs.ListenConfig{})
	cfg := verbs.QPConfig{SendDepth: 1 << 16, RecvDepth: 1 << 16}
	recvs := slices.Repeat([]verbs.RecvWR{{Segments: segs(make([]byte, 1<<20))}}, receives)
	sends := []verbs.SendWR{{Op: verbs.OpSend, Flags: verbs.Inline, Segments: segs(make([]byte, 1<<20))}}
	heap := func() int {
		var m runtime.MemStats
		runtime.GC()
		runtime.GC() // the second empties the pools
		runtime.ReadMemStats(&m)
		return int(m.HeapAlloc)
	}
	before, goroutines := heap(), runtime.NumGoroutine()
	for range pairs {
		client := newActive(t, Config{}, l.Addr(), cfg)
		done := startConnect(t, client)
		server, err := acceptOne(t, l, cfg)
		require.NoError(t, errors.Join(err, (<-done).err, client.PostRecv(recvs), server.PostRecv(recvs), client.PostSend(sends)))
		_, err = server.Wait(make([]verbs.Completion, 1))
		require.NoError(t, err)
	}
	each := (heap() - before) / (2 * pairs)
	t.Logf("%d bytes for each end", each)
	require.Less(t, each, limit)
	if runtime.GOOS == "linux" || runtime.GOOS == "darwin" {
		require.Less(t, runtime.NumGoroutine(), goroutines+pairs/10)
	}
	runtime.KeepAlive(recvs)
	runtime.KeepAlive(sends)
}
