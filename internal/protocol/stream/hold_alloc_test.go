//go:build !race

package stream

import (
	"io"
	"testing"

	"github.com/stretchr/testify/require"
)

// This does not run under the race detector, which makes sync.Pool drop items.
func TestJoiningAllocatesNothing(t *testing.T) {
	a, b := newNullPair()
	client, server := openPair(t, a, b, extensionVersion, Config{MaxWindow: MinWindow})
	const writes, size = 200, 16
	out, in := make([]byte, size), make([]byte, writes*size)
	joined := 0
	burst := func() {
		for range writes {
			if _, err := client.Write(out); err != nil {
				t.Fatal(err)
			}
		}
		joined += heldBytes(client)
		if _, err := io.ReadFull(server, in); err != nil {
			t.Fatal(err)
		}
	}
	require.Zero(t, testing.AllocsPerRun(100, burst))
	require.Positive(t, joined)
}
