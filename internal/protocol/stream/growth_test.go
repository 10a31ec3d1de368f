package stream

import (
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestWindowKeepsAheadOfSlowStart(t *testing.T) {
	const initialWindow = 10 * 1448 // TCP's
	for _, roundTrip := range []time.Duration{2 * time.Millisecond, 300 * time.Millisecond, 2 * time.Second} {
		t.Run(roundTrip.String(), func(t *testing.T) {
			onModels(t, func(t *testing.T, a, b *modelQP) {
				a.wire.shape(roundTrip, 0)
				client, server := openPair(t, a, b, extensionVersion, Config{})
				time.Sleep(time.Minute)
				go writers["Write"](client, make([]byte, 64<<10))
				go server.CopyTo(io.Discard) //nolint:errcheck // it ends with the stream
				time.Sleep(roundTrip * 3 / 4)
				for flights := 1; flights <= 5; flights++ {
					slowStart := int64(initialWindow * (1<<flights - 1))
					require.GreaterOrEqual(t, server.Stats().BytesReceived, slowStart, "after %d flights", flights)
					time.Sleep(roundTrip)
				}
			})
		})
	}
}

func TestWindowOfASlowStreamStaysSmall(t *testing.T) {
	onModel(t, models["software"], 1, func(t *testing.T, a, b *modelQP) {
		a.wire.shape(40*time.Millisecond, 0)
		client, server := openPair(t, a, b, extensionVersion, Config{})
		for range 100 {
			transfer(t, client, server, 1<<10)
			time.Sleep(50 * time.Millisecond)
			require.Less(t, server.Stats().Window, baseWindow)
		}
	})
}

func TestALongRoundTripIsNotIdleness(t *testing.T) {
	const roundTrip, window = 3 * time.Second, 256 << 10
	onModel(t, models["software"], 1, func(t *testing.T, a, b *modelQP) {
		a.wire.shape(roundTrip, 0)
		client, server := openPair(t, a, b, extensionVersion, Config{MaxWindow: window})
		go writers["Write"](client, make([]byte, 64<<10))
		go server.CopyTo(io.Discard) //nolint:errcheck // it ends with the stream
		time.Sleep(3 * roundTrip)
		for range 100 {
			time.Sleep(roundTrip / 4)
			require.Equal(t, window, server.Stats().Window)
		}
	})
}
