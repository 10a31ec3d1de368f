package ib_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/wire/ib"
)

func TestCredits(t *testing.T) {
	for code, want := range map[ib.Syndrome]int{0: 0, 1: 1, 4: 4, 5: 6, 6: 8, 15: 192, 16: 256, 30: 32768} {
		got, ok := code.Credits()
		require.True(t, ok)
		require.Equal(t, want, got)
		require.Equal(t, code, ib.CreditACK(want))
	}
	require.Equal(t, ib.Syndrome(15), ib.CreditACK(255))
	require.Equal(t, ib.Syndrome(30), ib.CreditACK(1<<30))
	_, ok := ib.ACKUnlimited.Credits()
	require.False(t, ok)
}
