package main

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestByteCounts(t *testing.T) {
	for text, want := range map[string]byteCount{"512": 512, "512B": 512, "64KiB": 64 << 10, "4 k": 4 << 10, "1mib": 1 << 20} {
		var got byteCount
		require.NoError(t, got.Set(text))
		require.Equal(t, want, got, text)
	}
}
