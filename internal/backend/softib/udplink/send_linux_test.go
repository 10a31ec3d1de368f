package udplink

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestBatchesBecomeDatagrams(t *testing.T) {
	eachOffload(t, func(t *testing.T, from, to *port, both bool) {
		for _, test := range []struct {
			sizes     []int
			datagrams int
		}{
			{[]int{0}, 1},
			{[]int{1024, 1024, 1024, 8}, 1},
			{[]int{8, 1024, 1024, 512, 512}, 3},
			{slices.Repeat([]int{4096}, 16), 2},
			{slices.Repeat([]int{16}, 2*maxSegments+1), 3},
		} {
			if !both {
				test.datagrams = len(test.sizes)
			}
			require.Equal(t, test.datagrams, sendAndReceive(t, from, to, makePackets(test.sizes...)), "sizes %v", test.sizes)
		}
	})
}

func TestFallsBackWhenSegmentationFails(t *testing.T) {
	from, to := openPort(t, Network{}), openPort(t, Network{})
	sizes := slices.Repeat([]int{1024}, 10)
	require.Equal(t, 1, sendAndReceive(t, from, to, makePackets(sizes...)))

	// Linux refuses to segment for a socket that sends no UDP checksums.
	require.NoError(t, unix.SetsockoptInt(from.sendSockets[0].fd, unix.SOL_SOCKET, unix.SO_NO_CHECK, 1))
	require.Equal(t, len(sizes), sendAndReceive(t, from, to, makePackets(sizes...)))
	require.False(t, from.useGSO)
}
