package simulated

import (
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conntest"
	"github.com/rdmaconn/rdmaconn/internal/test/simtest"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
)

func TestAPausedReaderLosesNothing(t *testing.T) {
	simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
		const timeout = time.Second
		cfg.Faults = simfabric.Faults{Delay: time.Millisecond, Loss: 0.01}
		client, server := simtest.Pair(t, cfg, 1).SetupWithTimeout(timeout).Pair(t)
		data, sent := conntest.Bytes(1, 3<<20), make(chan error, 1)
		go func() { sent <- simtest.Send(client, data) }()

		for _, part := range [][]byte{data[:100], data[100 : 1<<20]} {
			time.Sleep(10 * timeout)
			require.Empty(t, sent, "the writer should be waiting")
			conntest.RequireStream(t, io.LimitReader(server, int64(len(part))), part)
		}
		time.Sleep(10 * timeout)
		conntest.RequireStream(t, server, data[1<<20:])
		require.NoError(t, <-sent)
	})
}
