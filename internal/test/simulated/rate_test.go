package simulated

import (
	"fmt"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/simtest"
	"github.com/rdmaconn/rdmaconn/provider/simfabric"
	"github.com/rdmaconn/rdmaconn/qos"
)

// TCP carries one window in each round trip, after a slow start that doubles from ten segments.
func TestAStreamFillsALongLink(t *testing.T) {
	const window, slowStart, measured = 2 << 20, 8, 3
	for _, c := range []struct {
		roundTrip time.Duration
		size      int
	}{
		{2 * time.Millisecond, 64},
		{40 * time.Millisecond, 1 << 10},
		{40 * time.Millisecond, 4 << 10},
		{260 * time.Millisecond, 1 << 20},
	} {
		simtest.Run(t, fmt.Sprint(c), func(t *testing.T) {
			s := simtest.Pair(t, simfabric.Config{Faults: simfabric.Faults{Delay: c.roundTrip / 4}}, 1).Setup()
			s.Listen.MaxWindow = window
			client, server := s.Pair(t)
			defer client.Abort()
			go func() {
				block := make([]byte, c.size)
				for err := error(nil); err == nil; {
					_, err = client.Write(block)
				}
			}()
			go io.Copy(io.Discard, server) //nolint:errcheck // it ends with the stream
			time.Sleep(slowStart * c.roundTrip)
			before := server.Stats().BytesReceived
			time.Sleep(measured * c.roundTrip)
			windows := float64(server.Stats().BytesReceived-before) / window
			t.Logf("%.2f windows in slow start, and %.2f in each round trip after it", float64(before)/window, windows/measured)
			require.Greater(t, before, int64(window))
			require.Greater(t, windows/measured, 0.7)
		})
	}
}

func TestAWriteIsReadableAsItArrivesOnALinkThatHasSlowed(t *testing.T) {
	simtest.RunOnEachKind(t, func(t *testing.T, cfg simfabric.Config) {
		cfg.MTU = 1024
		r := simtest.Pair(t, cfg, 1)
		client, server := r.Setup().Pair(t)
		data := make([]byte, 1e6)
		write := func() { _, _ = client.Write(data) } // the reader notices a failure
		go write()
		_, err := io.CopyN(io.Discard, server, int64(len(data)))
		require.NoError(t, err)
		require.Greater(t, server.Stats().Window, len(data))

		r.Uplink().Impair(simfabric.Faults{Rate: 400 * qos.Kbps})
		go write()
		buf := make([]byte, len(data))
		for left := len(data); left > 0; {
			require.NoError(t, server.SetReadDeadline(time.Now().Add(4*time.Second)))
			n, err := server.Read(buf)
			require.NoError(t, err)
			left -= n
		}
	})
}
