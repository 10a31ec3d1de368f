package multipath_test

import (
	"io"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestPausedReaderIsNoFailure(t *testing.T) {
	for name, plan := range modes {
		t.Run(name, func(t *testing.T) {
			simulate(t, plan, func(t *testing.T, r *rig) {
				client, server := r.Pair(t)
				data := conntest.Bytes(1, 1<<20)
				var writer sync.WaitGroup
				defer writer.Wait()
				writer.Go(func() {
					_, err := client.Write(data)
					assert.NoError(t, err)
					assert.NoError(t, client.Close())
				})
				time.Sleep(time.Minute)
				require.Empty(t, r.dialerLog.changes())
				require.EqualValues(t, 256<<10, server.Stats().BytesReceived)
				require.EqualValues(t, 256<<10, client.Stats().BytesSent)

				// The room that reading makes is first announced on a path that is cut.
				r.rail(0).Cut()
				start := time.Now()
				conntest.RequireStream(t, server, data)
				require.Less(t, time.Since(start), 2*stallTarget)
			})
		})
	}
}

func TestIdleConnectionGivesBackItsWindows(t *testing.T) {
	simulate(t, striped, func(t *testing.T, r *rig) {
		client, server := r.Pair(t)
		before := verbs.RegisteredBytes.Load()
		go func() { _, _ = client.Write(make([]byte, 4<<20)) }() // the reader notices a failure
		_, err := io.CopyN(io.Discard, server, 4<<20)
		require.NoError(t, err)
		require.Greater(t, verbs.RegisteredBytes.Load(), before)
		time.Sleep(5 * time.Second)
		require.LessOrEqual(t, verbs.RegisteredBytes.Load(), before)
		require.Empty(t, r.dialerLog.changes())
	})
}

// The window has grown to its limit first. Its data is ordinary memory, so the
// streams' share of the budget for windows is free for other connections.
func TestPausedReaderHoldsOnlyItsWindow(t *testing.T) {
	const window = 1 << 20
	for name, plan := range modes {
		t.Run(name, func(t *testing.T) {
			simulate(t, plan, func(t *testing.T, r *rig) {
				r.Dialer.MaxWindow, r.Listen.MaxWindow = window, window
				client, server := r.Pair(t)
				before := verbs.RegisteredBytes.Load()
				go func() { _, _ = client.Write(make([]byte, 4*window)) }() // Abort ends it
				defer client.Abort()
				_, err := io.CopyN(io.Discard, server, 2*window)
				require.NoError(t, err)
				time.Sleep(5 * time.Second)
				require.EqualValues(t, 3*window, server.Stats().BytesReceived)
				require.EqualValues(t, 3*window, client.Stats().BytesSent)
				require.LessOrEqual(t, verbs.RegisteredBytes.Load(), before)
			})
		})
	}
}

func TestSlowReaderKeepsASmallWindow(t *testing.T) {
	simulate(t, standby, func(t *testing.T, r *rig) {
		client, server := r.Pair(t)
		flood(t, client, server)
		for range 40 {
			_, err := io.CopyN(io.Discard, server, 16<<10)
			require.NoError(t, err)
			time.Sleep(100 * time.Millisecond)
		}
		require.Equal(t, 256<<10, server.Stats().Window)
	})
}
