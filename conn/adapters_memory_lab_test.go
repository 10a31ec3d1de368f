//go:build lab && linux && (amd64 || arm64) && (cgo || rdmadevice)

package conn_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/command/doctor"
	"github.com/rdmaconn/rdmaconn/internal/test/adapters"
	"github.com/rdmaconn/rdmaconn/internal/test/lab"
)

// The profile has the kernel pin as much as mlx5's library would for each queue.
func TestLabIdleStreamsOnMLX5(t *testing.T) {
	withEchoPeer(t, func(_ lab.Machine, peer echoPeer) {
		adapters.Use(t, adapters.MLX5)
		port := peer.listen(t, echoRequest{FailureTimeout: lab.Patience})
		predicted := doctor.Look().IdleStreams()

		conns, err := dialUntilFailure(t, labRXE, peer, port)
		t.Logf("%d streams, where doctor predicted %d, and then: %v", len(conns), predicted, err)
		require.ErrorIs(t, err, conn.ErrNoMemory)
		require.GreaterOrEqual(t, len(conns), 100)
		require.InDelta(t, len(conns), predicted, 2, "doctor's figure")
		requireRecovery(t, labRXE, peer, port, conns)
	}, lab.Unprivileged(8<<20), adapters.Layer(t))
}
