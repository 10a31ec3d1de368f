package probe

import (
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/qos"
)

func TestMeasurements(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		calls := 0
		spiky := func() time.Duration {
			calls++
			if calls%4 == 1 {
				return 9 * time.Millisecond
			}
			return 31 * time.Microsecond
		}
		latency, err := connect(t, NewServer(noAddresses), qos.Gbps, qos.Gbps, spiky).Latency()
		require.NoError(t, err)
		assert.Equal(t, 31*time.Microsecond, latency, "the median ignores spikes")

		for _, rates := range [][2]qos.Rate{{qos.Gbps, 40 * qos.Mbps}, {40 * qos.Mbps, qos.Gbps}} {
			rate, err := connect(t, NewServer(noAddresses), rates[0], rates[1], func() time.Duration { return 20 * time.Millisecond }).Bandwidth()
			require.NoError(t, err)
			assert.InEpsilon(t, 40e6, float64(rate), 0.11, "the slower direction counts")
		}
	})
}

func TestOneStallDoesNotSetTheBandwidth(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := connect(t, NewServer(noAddresses), 40*qos.Mbps, qos.Gbps, func() time.Duration { return 0 })
		c.conn = &stallOnce{ReadWriter: c.conn}
		rate, err := c.Bandwidth()
		require.NoError(t, err)
		assert.InEpsilon(t, 40e6, float64(rate), 0.01)
	})
}

// A stallOnce delays the first write of a transfer by a second.
type stallOnce struct {
	io.ReadWriter
	stalled bool
}

func (s *stallOnce) Write(b []byte) (int, error) {
	if len(b) > messageLen && !s.stalled {
		s.stalled = true
		time.Sleep(time.Second)
	}
	return s.ReadWriter.Write(b)
}
