package conn_test

import (
	"errors"
	"fmt"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaconn/rdmaconn/conn"
	"github.com/rdmaconn/rdmaconn/internal/verbs"
)

func TestDialReportsTheMostInformativeFailure(t *testing.T) {
	withTwoHosts(t, 1, func(t *testing.T, h *twoHosts) {
		h.script(failsWith(fmt.Errorf("%w: no library", verbs.ErrNoDevice)), hangs, nil)
		_, err := h.Dialer.Dial("rdma", "10.1.0.2:9")
		requireFatal(t, err, "dial", conn.ErrNoListener)
		require.ErrorIs(t, err, syscall.ECONNREFUSED)
		require.NotErrorIs(t, err, conn.ErrUnreachable)
		require.NotErrorIs(t, err, conn.ErrRejected)
		require.EqualError(t, err, "dial rdma 10.1.0.2:9: connection refused: nothing is listening [roce/simulated: connect]; "+
			"peer unreachable [roce/simulated: resolve route]")

		all, ok := errors.AsType[*conn.AttemptsError](err)
		require.True(t, ok)
		require.ErrorIs(t, all.Attempts[0].Err, conn.ErrNoDevice)
		staged, ok := errors.AsType[*conn.StageError](err)
		require.True(t, ok)
		require.Equal(t, conn.StageConnect, staged.Stage)
	})
}
