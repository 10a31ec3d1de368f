package conn_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/provider"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestInfo(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		h.Dialer.Class, h.Dialer.FailureTimeout = qos.LowLatency, 2*time.Second
		client, server := h.Pair(t)
		for c, timeout := range map[*conn.Conn]time.Duration{client: 2 * time.Second, server: qos.DefaultFailureTimeout} {
			info := c.Info()
			require.Equal(t, "roce", info.Network)
			require.Equal(t, provider.Simulated, info.Backend)
			require.Equal(t, qos.LowLatency.DSCP(), info.Class.DSCP())
			require.True(t, info.ClassApplied)
			require.Equal(t, timeout, info.FailureTimeout)
			require.InDelta(t, timeout*3/4, info.DetectionTime, float64(timeout/4))
			require.Empty(t, info.Unapplied)
		}
	})
}
