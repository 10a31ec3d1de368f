//go:build !race

package softiwarp

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

// A stream's timers ask while data flows, so on a slow machine they ask in every round trip.
func TestAskingTCPAllocatesNothing(t *testing.T) {
	_, q := openRaw(t, listen(t, Config{}, verbs.ListenConfig{}), true)
	require.Zero(t, testing.AllocsPerRun(100, func() { q.Delivery() }))
}
