package softib_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/internal/test/conformance"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
	"github.com/rdmaconn/rdmaconn/qos"
)

func TestOneKeepaliveServesAPeer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const conns, intervals = 100, 40
		n := newNetwork(t)
		s, client, server := n.setup()
		var ends []*conformance.End
		for range conns {
			a, b := conformance.Connect(t, s)
			ends = append(ends, a, b)
		}
		time.Sleep(intervals * qos.DefaultFailureTimeout / 4)
		require.InDelta(t, intervals, client.Counters().Keepalives, 1)
		require.InDelta(t, intervals, server.Counters().Keepalives, 1)

		n.lose(func(record) bool { return true })
		cut := time.Now()
		for _, e := range ends {
			require.ErrorIs(t, e.Failure(), verbs.ErrPeerLost)
		}
		require.LessOrEqual(t, time.Since(cut), qos.DefaultFailureTimeout)
	})
}
