package stream

import (
	"io"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A limitedQP reports a ReceiveLimit.
type limitedQP struct {
	verbs.QP
	limit atomic.Int64
}

func (q *limitedQP) Delivery() verbs.Delivery {
	d := q.QP.Delivery()
	d.ReceiveLimit = int(q.limit.Load())
	return d
}

func TestWindowFollowsTheReceiveLimit(t *testing.T) {
	onModel(t, models["software"], 1, func(t *testing.T, a, b *modelQP) {
		const trip = 10 * time.Millisecond
		a.wire.shape(trip, 0)
		client, server := openPair(t, a, b, extensionVersion, Config{})
		limited := &limitedQP{QP: b}
		server.driver.Lock()
		server.roundTrip = roundTrip{qp: limited}
		server.driver.Unlock()
		limited.limit.Store(1)
		go writers["Write"](client, make([]byte, 64<<10))
		go server.CopyTo(io.Discard) //nolint:errcheck // it ends with the stream
		for _, step := range []struct{ limit, want int }{
			{140 << 10, 128 << 10}, {47 << 10, 32 << 10}, {1 << 10, 2 * baseChunk}, {600 << 10, 512 << 10},
		} {
			limited.limit.Store(int64(step.limit))
			time.Sleep(8 * trip)
			require.Equal(t, step.want, server.Stats().Window, "within %d", step.limit)
		}
	})
}
