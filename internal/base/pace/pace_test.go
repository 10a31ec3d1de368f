package pace

import (
	"math"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestPacer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := New(1000)
		require.Equal(t, 250, p.BytesIn(time.Second/4))
		p.Charge(500)
		p.Charge(1000)
		require.Equal(t, 1500*time.Millisecond, time.Until(p.Due()))
		p.Refund(1000)
		require.Equal(t, 500*time.Millisecond, time.Until(p.Due()))

		time.Sleep(time.Hour)
		p.Charge(1000)
		require.Equal(t, time.Second-Slack, time.Until(p.Due()), "idle time is credited only up to Slack")
	})
}

func TestHugeChargeDoesNotOverflow(t *testing.T) {
	p := New(0.125)
	p.Charge(math.MaxInt)
	require.Greater(t, time.Until(p.Due()), 100*365*24*time.Hour)
}
