package udplink

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/backend/softib"
)

func TestCapacityFitsTheBufferGranted(t *testing.T) {
	for _, n := range []Network{{Buffer: 64 << 10}, {Buffer: StockBuffer}, {Buffer: StockBuffer, NoOffload: true}} {
		for _, mtu := range []int{1024, 4096} {
			from, to := openPort(t, n), openPort(t, n)
			require.GreaterOrEqual(t, to.Info().Capacity, n.Buffer/2)
			sendAndReceive(t, from, to, makePackets(slices.Repeat([]int{mtu}, to.Info().Capacity/mtu)...))
		}
	}
}

func TestUncoalescedCapacityFitsTheBufferGranted(t *testing.T) {
	for _, mtu := range []int{256, 1024, 2048, 4096} {
		from, to := openPort(t, Network{NoOffload: true}), openPort(t, Network{Buffer: StockBuffer})
		count := to.Info().UncoalescedCapacity / max(mtu, softib.MinPacketCharge)
		require.Equal(t, count, sendAndReceive(t, from, to, makePackets(slices.Repeat([]int{mtu}, count)...)))
	}
}
