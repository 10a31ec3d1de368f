package stream

import (
	"context"
	"errors"
	"io"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// countFlushes makes a queue pair that counts its OpFlush requests.
func countFlushes(qp *modelQP) (*spyQP, *atomic.Int64) {
	n := new(atomic.Int64)
	return &spyQP{modelQP: qp, posting: func(wrs []verbs.SendWR) {
		for _, wr := range wrs {
			if wr.Op == verbs.OpFlush {
				n.Add(1)
			}
		}
	}}, n
}

// allProven reports whether Flush has nothing to wait for.
func allProven(c *Conn) bool {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return c.Flush(ctx) == nil
}

func TestProofsCostOneRequestForEachPause(t *testing.T) {
	onModels(t, func(t *testing.T, a, b *modelQP) {
		a.wire.shape(40*time.Millisecond, 0)
		spy, flushes := countFlushes(a)
		client, server := openPair(t, spy, b, extensionVersion, Config{})
		go server.CopyTo(io.Discard) //nolint:errcheck // it ends with the stream
		time.Sleep(time.Minute)
		require.Zero(t, flushes.Load(), "before any write")

		for range 100 {
			_, err := client.Write([]byte("steady"))
			require.NoError(t, err)
			time.Sleep(proofDelay / 3)
		}
		require.Zero(t, flushes.Load(), "while writing goes on")
		time.Sleep(100 * time.Millisecond)
		require.True(t, allProven(client))
		time.Sleep(time.Minute)
		require.LessOrEqual(t, flushes.Load(), int64(1))

		flushes.Store(0)
		_, err := client.Write([]byte("lone"))
		require.NoError(t, err)
		require.False(t, allProven(client))
		time.Sleep(100 * time.Millisecond)
		require.True(t, allProven(client))
		require.Equal(t, a.caps.Quirks.EarlyCompletion, flushes.Load() > 0, "only iWARP needs a request")
	})
}

func TestNoProofIsSentThatCouldEndTheConnection(t *testing.T) {
	onModel(t, models["iwarp"], 1, func(t *testing.T, a, b *modelQP) {
		spy, flushes := countFlushes(a)
		spy.unproven = true
		client, server := openPair(t, spy, b, 0, Config{})
		transfer(t, client, server, 100)
		time.Sleep(time.Minute)
		require.ErrorIs(t, client.Flush(t.Context()), errors.ErrUnsupported)
		require.Zero(t, flushes.Load())
	})
}

func TestFlush(t *testing.T) {
	const roundTrip = 40 * time.Millisecond
	onModels(t, func(t *testing.T, a, b *modelQP) {
		a.wire.shape(roundTrip, 0)
		client, server := openPair(t, a, b, extensionVersion, Config{})
		start := time.Now()
		require.NoError(t, client.Flush(t.Context()))
		data := writeBurst(t, client)
		require.NoError(t, client.SetWriteDeadline(time.Now()))
		require.NoError(t, client.Flush(t.Context()))
		require.InDelta(t, roundTrip, time.Since(start), float64(time.Millisecond))
		require.EqualValues(t, len(data), server.Stats().BytesReceived)

		a.wire.cutLink()
		require.NoError(t, client.SetWriteDeadline(time.Time{}))
		_, err := client.Write([]byte("lost"))
		require.NoError(t, err)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		require.Equal(t, context.DeadlineExceeded, client.Flush(ctx))
		time.AfterFunc(time.Second, client.Abort)
		require.Equal(t, net.ErrClosed, client.Flush(t.Context()))
	})
}

func TestRecurringPausesSoonGetNoProof(t *testing.T) {
	onModel(t, models["software"], 1, func(t *testing.T, a, b *modelQP) {
		spy, flushes := countFlushes(a)
		client, server := openPair(t, spy, b, extensionVersion, Config{})
		go server.CopyTo(io.Discard) //nolint:errcheck // it ends with the stream
		writeAndPause := func(times int, pause time.Duration) {
			for range times {
				_, err := client.Write([]byte("request"))
				require.NoError(t, err)
				time.Sleep(pause)
			}
		}
		writeAndPause(30, 10*proofDelay)
		flushes.Store(0)
		writeAndPause(100, 10*proofDelay)
		require.Zero(t, flushes.Load())

		time.Sleep(2 * maxProofDelay)
		require.True(t, allProven(client), "once the requests have stopped")
		time.Sleep(maxProofDelay)
		writeAndPause(1, 2*proofDelay)
		require.True(t, allProven(client), "after a long pause the delay is short again")
	})
}
