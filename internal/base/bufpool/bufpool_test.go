package bufpool

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestGetRoundsTheCapacityUp(t *testing.T) {
	// The second pass gets the buffers that the first has released.
	for range 2 {
		for n, capacity := range map[int]int{0: 64, 1: 64, 64: 64, 65: 128, 4096: 4096, 4097: 8192, 1 << 20: 1 << 20} {
			b := Get(n)
			require.Len(t, b.Bytes, n)
			require.Equal(t, capacity, cap(b.Bytes))
			b.Bytes = b.Bytes[:0]
			b.Release()
		}
	}
}
